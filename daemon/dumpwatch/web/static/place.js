// Keeps the reader's place while the sections above it fill, from a load or a link until the reader moves.

class Place {
  constructor() {
    history.scrollRestoration = "manual";
    new ResizeObserver(() => this.restore()).observe(document.body);
    for (const name of ["wheel", "touchstart", "keydown", "pointerdown"]) addEventListener(name, () => this.hold(null), { passive: true });
    // A scroll bar sends no other event. Scrolling that comes with a change of height is the browser's own.
    addEventListener("scroll", () => document.body.offsetHeight === this.height && scrollY !== this.scrolled && this.hold(null));
    addEventListener("hashchange", () => this.hold(Place.atTop(location.hash.slice(1))));
    addEventListener("pagehide", () => stored(() => sessionStorage.setItem(location.href, JSON.stringify(this.held ?? Place.present()))));
    const [arrival] = performance.getEntriesByType("navigation");
    const before = arrival?.type === "navigate" ? null : stored(() => JSON.parse(sessionStorage.getItem(location.href)));
    this.hold(before ?? Place.atTop(location.hash.slice(1)));
  }

  /** A place is an element's id, and its distance from the top of the window. */
  static atTop(id) {
    return id ? { id, top: parseFloat(getComputedStyle(document.documentElement).scrollPaddingTop) } : null;
  }

  static present() {
    const places = [...document.querySelectorAll("main section:not([hidden])")].map((each) => ({ id: each.id, top: each.getBoundingClientRect().top }));
    return places.findLast(({ top }) => top < 100) ?? places[0] ?? null;
  }

  goTo(id) {
    this.hold(Place.atTop(id));
  }

  hold(place) {
    this.held = place;
    document.documentElement.classList.toggle("held", Boolean(place));
    this.restore();
  }

  restore() {
    const target = this.held && byId(this.held.id);
    if (!target) return;
    scrollBy(0, target.getBoundingClientRect().top - this.held.top);
    [this.height, this.scrolled] = [document.body.offsetHeight, scrollY];
  }
}
