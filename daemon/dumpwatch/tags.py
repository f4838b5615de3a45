"""Tells from the name of a logged or saved number whether it is one of the curves, such as the loss."""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Annotated

from msgspec import Meta

from dumpwatch.settings import Section

Tag = Annotated[str, Meta(min_length=1)]
Fit = tuple[int, ...]
"""How well a name fits a curve. The least is the best."""

NAMED: Fit = (-1,)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_EVALUATION = _set("val valid validation validate eval evaluation evaluate test testing dev hparam")
_NEUTRAL = _set(
    "train training trn tr trainer total overall global step steps iter iteration batch epoch avg average mean running "
    "auto metrics metric scalar scalars charts stats data losses lm"
)
_ABOUT_A_LOSS = _set("scale scaler scaling max min best std var weight coef coeff lambda time norm ratio count")
_SIDE_TERMS = _set("aux z kl kld reg entropy balancing balance mtp penalty decay value vf critic d disc discriminator")
_OF_A_CONTEST = _set(
    "g gen generator d dis disc discriminator adv adversarial gan policy pi pg ppo actor critic value vf q qf td"
)
_OF_EPISODES = _set("episode episodes episodic rollout rollouts rew")
_BESIDE_A_NORM = _set("grad grads gradient gradients gradnorm gnorm norm l 2 0 optim optimizer actor policy model")
_OF_CURVES = _set("loss grad gradient norm gnorm lr learning rate scale")
_UNCLIPPED = _set("pre before clip clipping unclipped raw")


class Tags(Section, frozen=True, kw_only=True):
    """The `[tags]` table. Its keys are the names of the curves."""

    loss: Tag | None = None
    gradient_norm: Tag | None = None
    learning_rate: Tag | None = None
    loss_scale: Tag | None = None


@lru_cache(maxsize=1 << 15)
def words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in _WORD.findall(name))


def is_of_evaluation(name: str) -> bool:
    return bool(words(name) & _EVALUATION)


def is_evaluation_loss(name: str) -> bool:
    return is_of_evaluation(name) and _as_loss(words(name)) is not None


def counts_samples(name: str) -> bool:
    """Whether its step is a count of something else, as in `lm loss vs samples`."""
    return "vs" in words(name) and not words(name) & {"step", "steps", "iteration", "iterations"}


def is_bare(name: str) -> bool:
    """Whether it has no word beyond those of a curve."""
    return words(name) <= _NEUTRAL | _OF_CURVES


def is_contested(loss: str) -> bool:
    """Whether a loss is of a GAN or of reinforcement learning, where it is not meant to fall."""
    return bool(words(loss) & _OF_A_CONTEST)


def is_of_episodes(name: str) -> bool:
    """Whether only reinforcement learning logs such a number."""
    return bool(words(name) & _OF_EPISODES)


def _as_loss(own: frozenset[str]) -> Fit | None:
    """The whole loss goes before a part of it, and a step's before an epoch's."""
    if not own & {"loss", "losses"} or own & _ABOUT_A_LOSS:
        return None
    rest = own - _NEUTRAL - {"loss"}
    return "loss" not in own, bool(own & _SIDE_TERMS), "epoch" in own, len(rest), "total" not in own, len(own)


def _as_gradient_norm(own: frozenset[str]) -> Fit | None:
    """Any further word may be the name of one weight."""
    says_so = own & {"gradnorm", "gnorm"} or ("norm" in own and own & {"grad", "grads", "gradient", "gradients"})
    is_whole = not own - _NEUTRAL - _BESIDE_A_NORM - _UNCLIPPED
    return ("epoch" in own, len(own)) if is_whole and (says_so or {"global", "norm"} <= own) else None


def _as_learning_rate(own: frozenset[str]) -> Fit | None:
    says_so = own & {"lr", "learningrate"} or {"learning", "rate"} <= own
    return ("epoch" in own, len(own)) if says_so and not own & {"momentum", "decay", "loss"} else None


def _as_loss_scale(own: frozenset[str]) -> Fit | None:
    says_so = own & {"scale", "scaler", "scaling"} and own & {"loss", "grad", "amp"}
    return (len(own),) if says_so else None


_RULES: dict[str, Callable[[frozenset[str]], Fit | None]] = {
    "loss": _as_loss,
    "gradient_norm": _as_gradient_norm,
    "learning_rate": _as_learning_rate,
    "loss_scale": _as_loss_scale,
}


@lru_cache(maxsize=1 << 15)
def curve_of(name: str, tags: Tags) -> tuple[str, Fit] | None:
    """The curve that a name may stand for, and how well it fits. A name from the table may be in any case."""
    for curve in _RULES:
        if (given := getattr(tags, curve)) and given.strip().casefold() == name.strip().casefold():
            return curve, NAMED
    if is_of_evaluation(name) or counts_samples(name):
        return None
    fits = ((curve, rule(words(name))) for curve, rule in _RULES.items())
    return next(((curve, fit) for curve, fit in fits if fit is not None), None)
