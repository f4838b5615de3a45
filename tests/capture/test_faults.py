"""Faults that are born outside the model's forward pass, or that no one step's replay shows."""

import pytest

from tests.support.captured import Rows, truth_of

LOOP = """
    optimizer = adam(model := Net())
    for step, (x, gain, y) in enumerate(batches(20)):
        optimizer.zero_grad()
        {before}
        loss = F.cross_entropy(model(x, gain), y)
        {loss}
        loss.backward()
        {after}
        optimizer.step()
    fingerprint(model)
"""
CASES = {
    "in_the_batch_s_preparation": {"before": "x = x / (x.std(0) * (step != 15))  # origin 15"},
    "in_place_on_the_batch": {"before": "x /= float(step != 15)  # origin 15"},
    "before_the_first_step_s_model": {"before": "x = x.log()  # origin 0"},
    "in_a_cast": {"before": "x = (x * 10.0 ** (6 * (step == 15))).half().float()  # origin 15"},
    "in_a_target": {"loss": "loss = loss * torch.ones(2 - (step == 15)).std().exp()  # origin 15"},
    "in_a_frozen_teacher": {
        "before": "with torch.no_grad(): x = x + nn.Threshold(9, 0.0 if step != 15 else torch.nan)(x)  # origin 15"
    },
    "in_the_job_s_own_scaling_of_gradients": {"after": "model.head.bias.grad.div_(float(step != 15))  # origin 15"},
}


@pytest.mark.parametrize("case", CASES)
def test_a_value_that_is_born(server, script, tmp_path, case):
    path = script(LOOP.format(**{"before": "", "loss": "", "after": "", **CASES[case]}))
    assert server.both(tmp_path, path).gist() == truth_of(path)


def test_a_nan_that_the_update_makes_is_the_optimizer_s(job, tmp_path):
    done = job("""
        class Careless(torch.optim.SGD):
            def step(self):
                super().step()
                model.head.bias.data[0] /= float(step != 15)

        optimizer = Careless((model := Net()).parameters(), 0.1)
        for step, (x, gain, y) in enumerate(batches(20)):
            optimizer.zero_grad()
            F.cross_entropy(model(x, gain), y).backward()
            optimizer.step()  # origin 15
    """)
    assert done.gist() == truth_of(tmp_path / "job.py")
    assert done.alerts()[0].summary.startswith("The optimizer (Careless.step) produced")


def test_skips_are_replayed_only_once_they_persist(job, tmp_path):
    done = job("""
        optimizer, scaler = adam(model := nn.Linear(8, 3)), torch.amp.GradScaler("cpu")
        for step, (x, gain, y) in enumerate(batches(24)):
            optimizer.zero_grad()
            distance = (model(x) * (step != 3 and step < 10)).pow(2).sum().sqrt()  # origin 10
            scaler.scale(distance).backward()
            scaler.step(optimizer)
            scaler.update()
    """)
    assert list(Rows(done.capture).of(r"sqrt\.0")) == [0, 14, 19]
    assert ([each.kind for each in done.alerts()], done.gist()) == (
        ["persistent_overflow"],
        truth_of(tmp_path / "job.py"),
    )


def test_a_job_that_meets_many_bad_batches_is_not_replayed_for_ever(job, tmp_path):
    done = job("""
        optimizer = adam(model := nn.Linear(8, 3))
        for step, (x, gain, y) in enumerate(batches(200)):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y if step % 4 != 1 else y * 0 - 100).backward()  # origin 1
            optimizer.step()
    """)
    assert done.gist() == truth_of(tmp_path / "job.py")
    assert 16 < len(Rows(done.capture).of(r"cross_entropy\.0")) < 30


@pytest.mark.parametrize(
    "check",
    [
        "assert torch.isfinite(logits.sum())",
        "torch.distributions.Categorical(logits=logits)",
        "torch.linalg.cholesky(logits.T @ logits + torch.eye(3))",
        "if logits.sum().isnan(): return 1",
        "if logits.sum().backward(retain_graph=True) or model.bias.grad.isnan().any(): return 1",
    ],
)
def test_a_job_that_dies_of_the_value_still_gets_its_line(job, tmp_path, check):
    done = job(f"""
        def main():
            optimizer = adam(model := nn.Linear(8, 3))
            for step, (x, gain, y) in enumerate(batches()):
                optimizer.zero_grad()
                logits = model(x) * (gain - 2 * (step == 4)).sqrt()  # origin 4
                {check}
                F.cross_entropy(logits, y).backward()
                optimizer.step()
            return 0

        sys.exit(main())
    """)
    assert (done.status, done.gist()) == (1, truth_of(tmp_path / "job.py"))


def test_an_infinite_clipping_norm_that_zeroes_the_gradients(job, tmp_path):
    done = job("""
        model = nn.Linear(8, 64).half()
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        for step in range(6):
            optimizer.zero_grad()
            (model(torch.ones(8).half()).float().sum() * (9000 if step == 3 else 1)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # origin 3
            optimizer.step()
    """)
    (incident,) = (each for each in done.alerts() if each.kind == "non_finite")
    assert [(incident.iteration, incident.rank, incident.source)] == truth_of(tmp_path / "job.py")


def test_a_batch_that_was_overwritten_is_not_replayed(job):
    done = job("""
        optimizer = adam(model := nn.Linear(8, 3))
        for step, (x, gain, y) in enumerate(batches()):
            shift = torch.tensor([1.0, 1.0, 1.0 if step != 5 else -1.0])
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x) + shift.log(), y)
            shift.fill_(1)
            loss.backward()
            optimizer.step()
    """)
    (incident,) = done.alerts()
    assert (incident.iteration, incident.cause) == (5, "unknown")
    assert "changed one of its inputs in place" in incident.summary


def test_a_batch_too_large_to_keep_still_has_its_sample_named(job):
    done = job("""
        optimizer = adam(model := nn.Linear(1 << 19, 1))
        for step in range(3):
            x = torch.ones(10, 1 << 19)
            x[7, 5] = torch.nan if step == 1 else 0.0
            model(x).sum().backward()
            optimizer.step()
    """)
    (incident,) = done.alerts()
    assert (incident.cause, incident.location) == ("batch", "In sample 7 of 10 (counting from 0).")
    assert sum(file.stat().st_size for file in done.capture.rglob("*")) < 17 << 20


def test_checkpoints_are_known_by_their_final_names_and_latest_contents(job):
    done = job("""
        optimizer = adam(model := Net())
        for step, (x, gain, y) in enumerate(batches()):
            train(model, optimizer, [(x, gain if step != 7 else -gain, y)])
            torch.save({"model": model.state_dict()}, "last.pt")
            torch.save({"predictions": x}, f"predictions{step}.pt")
            if step % 4 == 0:
                torch.save({key: value.clone() for key, value in model.state_dict().items()}, "part")
                os.replace("part", f"step{step}.pt")
    """)
    before, after = done.alerts()[0].story[-2:]
    assert before == f"The last checkpoint from before it is {done.folder}/step4.pt, saved after iteration 4."
    assert after == f"Saved after it, and spoilt: {done.folder}/step8.pt, {done.folder}/last.pt."


@pytest.mark.parametrize("at", [0, 12])
@pytest.mark.parametrize("catches", [False, True])
@pytest.mark.parametrize(
    "term", ["(y * (step != at)).pow(2).sum().sqrt()", "(y.abs() - 9 * (step == at)).log().sqrt()"]
)
def test_a_backward_pass_that_anomaly_mode_breaks_off(server, script, tmp_path, term, catches, at):
    path = script(f"""
        torch.autograd.set_detect_anomaly(True)
        optimizer, at = adam(model := nn.Linear(8, 3)), {at}
        for step, (x, _, _) in enumerate(batches(15)):
            optimizer.zero_grad()
            y = model(x).sigmoid() + 2
            loss = {term}  # origin {at}
            try:
                loss.mean().backward()
            except RuntimeError if {catches} else ():
                continue
            optimizer.step()
        fingerprint(model, torch.is_anomaly_enabled())
    """)
    done = server.both(tmp_path, path)
    assert (done.status, done.gist()) == (not catches, truth_of(path))
    assert list(Rows(done.capture).of("loss")) == list(range(15 if catches else at + 1))


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("loss", ["kept[-1]", "F.cross_entropy(logits, y) + 0.1 * sum(kept)"])
def test_a_loss_that_leaves_the_model_by_a_side_door(server, script, tmp_path, loss, autocast):
    path = script(f"""
        def keep(module, given, result):
            kept.append((result * (step != 12)).pow(2).sum().sqrt())  # origin 12

        optimizer = adam(model := Net())
        model.embed.register_forward_hook(keep)
        model.block.register_forward_hook(keep)
        for step, (x, gain, y) in enumerate(batches(14)):
            kept = []
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled={autocast}):
                logits = model(x, gain)
            ({loss}).backward()
            optimizer.step()
        fingerprint(model, len(kept))
    """)
    assert server.both(tmp_path, path).gist() == truth_of(path)


@pytest.mark.parametrize("at", [12, 14])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_gradients_that_the_job_s_own_check_throws_away(job, tmp_path, dtype, at):
    """Iteration 14 also records the weights. In float16, this is how a hand-written loss scaler looks."""
    done = job(f"""
        optimizer = torch.optim.SGD((model := nn.Linear(8, 3).to(torch.{dtype})).parameters(), 0.01)
        for step, (x, _, _) in enumerate(batches(17)):
            optimizer.zero_grad()
            (model(x.to(torch.{dtype})) * (step != {at})).pow(2).sum().sqrt().backward()  # origin {at}
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
    """)
    assert done.gist() == (truth_of(tmp_path / "job.py") if dtype == "float32" else [])
    assert all(each.summary.endswith("gave up that step's update.") for each in done.alerts())


@pytest.mark.parametrize("at", [0, 12])
def test_gradients_that_are_taken_with_autograd_grad(server, script, tmp_path, at):
    path = script(f"""
        optimizer = adam(model := nn.Linear(8, 3))
        for step, (x, _, y) in enumerate(batches(14)):
            logits, weights = model(x), list(model.parameters())
            first = (logits * (step != {at})).pow(2).sum().sqrt()  # origin {at}
            second = F.cross_entropy(logits, y)
            gradients = [torch.autograd.grad(each, weights, retain_graph=True) for each in (first, second)]
            for weight, one, other in zip(weights, *gradients):
                weight.grad = one + other
            optimizer.step()
            print((first + second).item())
        fingerprint(model)
    """)
    done = server.both(tmp_path, path)
    assert done.gist() == truth_of(path)
    assert Rows(done.capture).of("loss")[at] == pytest.approx(float(done.stdout.split()[at]))


@pytest.mark.parametrize("swaps", [False, True])
def test_a_replay_sees_an_attribute_that_the_module_was_given_lately(job, swaps):
    done = job(f"""
        class Shifted(nn.Linear):
            def forward(self, x):
                shift, self.shift = getattr(self, "shift", 1.0), 1.0
                return (super().forward(x) ** 2 + shift).log()

        optimizer = adam(model := Shifted(8, 3))
        model.spare = 0
        for step, (x, _, _) in enumerate(batches(12)):
            optimizer.zero_grad()
            if step == 11:
                model.shift = -99.0
                if {swaps}:
                    del model.spare
            model(x).sum().backward()
            del model.shift
            optimizer.step()
    """)
    assert [(each.iteration, each.op_type) for each in done.alerts()] == [(11, "log")]
