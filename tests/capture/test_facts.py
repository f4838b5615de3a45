"""What a step records, against what the job itself can see."""

import json
import math

import numpy as np
import pytest

from dumpwatch.roles import Fact, Role
from tests.support.captured import Rows, line_with
from tests.support.live import checked


def test_the_loss_the_scale_and_the_norms_before_clipping(job):
    done = job("""
        import json
        model, scaler, told = Net(), torch.amp.GradScaler("cpu", 2.0**19), []
        groups = [{"params": model.embed.parameters(), "lr": 0.5}, {"params": model.head.parameters()}]
        optimizer = torch.optim.Adam(groups)
        for x, gain, y in batches():
            model.zero_grad()
            before, scale = model.head.weight.detach().clone(), scaler.get_scale()
            with torch.autocast("cpu", torch.float16):
                loss = F.cross_entropy(model(x, gain), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = model.head.weight.grad.norm().item()
            nn.utils.clip_grad_norm_(model.parameters(), 0.001)
            scaler.step(optimizer)
            scaler.update()
            after = model.head.weight.detach()
            told.append([loss.item(), scale, norm, after.norm().item(), (after - before).norm().item()])
            told[-1].append(scaler.get_scale() == scale)
        print(json.dumps(told))
    """)
    rows, (losses, scales, norms, weights, changes, kept) = (
        Rows(done.capture),
        zip(*json.loads(done.stdout), strict=True),
    )
    applied = [at for at in range(12) if kept[at]]
    assert 0 < len(applied) < 12
    assert (list(rows.of("applied")), sorted([*rows.of("skipped"), *applied])) == (applied, list(range(12)))
    assert (list(rows.of("loss").values()), tuple(rows.of("loss_scale").values())) == (pytest.approx(losses), scales)
    assert [rows.of("head.weight.grad", "l2")[at] for at in applied] == pytest.approx([norms[at] for at in applied])
    assert list(rows.of("head.weight", "l2").values())[:10] == pytest.approx(weights[:10])
    assert list(rows.of("head.weight.update", "l2").values()) == pytest.approx(changes[:10], rel=1e-4)
    assert (rows.of("lr")[3], rows.of("lr.group1")[3]) == (0.5, 0.001)
    in_none, in_second = (rows.catalog.declarations[rows.tensors(name)[0]] for name in ("block.fc.bias", "head.bias"))
    assert (in_none.weight.rate, [in_second.weight.rate]) == (None, rows.tensors("lr.group1"))


def test_a_gradient_may_be_absent_zero_or_not_asked_for(job):
    done = job("""
        model = nn.ModuleDict({name: nn.Linear(2, 1, bias=False) for name in ("used", "zero", "detached", "thawed")})
        model.thawed.requires_grad_(False)
        optimizer = adam(model)
        for step in range(4):
            model.thawed.requires_grad_(step == 2)
            x = torch.ones(2)
            optimizer.zero_grad()
            (model.used(x) + 0 * model.zero(x) + model.detached(x).detach() + model.thawed(x)).backward()
            optimizer.step()
    """)
    rows = Rows(done.capture)
    assert list(rows.of("zero.weight.grad", "l2").values()) == [0] * 4
    assert (rows.of("detached.weight.grad"), list(rows.of("detached.weight.no_gradient"))) == ({}, [0, 1, 2, 3])
    assert (list(rows.of("thawed.weight.grad")), rows.of("thawed.weight.no_gradient")) == ([2], {})

    # The first step's edges show that the weight without a gradient shapes the loss all the same.
    reached, waiting = set(), rows.tensors("loss")
    while waiting:
        reached.add(tensor := waiting.pop())
        waiting += [each for each in rows.catalog.declarations[tensor].feeders or () if each >= 0]
    assert set(rows.tensors("detached.weight")) < reached


@pytest.mark.parametrize("clearing", ["optimizer.zero_grad()", "optimizer.zero_grad(set_to_none=False)", "pass"])
def test_gradients_that_are_never_cleared_show(job, clearing):
    done = job(f"""
        optimizer = adam(model := Net())
        for x, gain, y in batches(4):
            {clearing}
            for _ in range(2):
                F.cross_entropy(model(x, gain), y).backward()
            optimizer.step()
    """)
    rows = Rows(done.capture)
    expected = [0, *list(rows.gradient_norms().values())[:3]] if clearing == "pass" else [0] * 4
    assert list(rows.of("carried_gradient").values()) == pytest.approx(expected)
    assert list(rows.of("micro_batches").values()) == [2] * 4


def test_in_a_job_that_never_updates_zero_grad_ends_an_iteration(server, tmp_path):
    rows = Rows(server.run(tmp_path, "practice/loop_bugs.py", "nostep").capture)
    assert (list(rows.of("skipped")), rows.of("applied")) == (list(range(28)), {})
    assert set(rows.of(r"0\.weight\.update", "l2").values()) == {0}


@pytest.mark.parametrize(("name", "same"), [("samedata", True), ("ddp", False)])
def test_fingerprints_tell_whether_ranks_had_one_batch(server, tmp_path, name, same):
    root = server.run(tmp_path, "practice/loop_bugs.py", name).capture
    first, second = (list(Rows(root, rank).of("batch_fingerprint").values()) for rank in (0, 1))
    assert len(set(first)) == 28 and [a == b for a, b in zip(first, second, strict=True)] == [same] * 28


def test_a_batch_that_another_rank_sent_is_known_as_one(server, tmp_path):
    root = server.run(tmp_path, "run_report.py", "old09_receive_buffers").capture
    assert list(Rows(root, 1).of("batch_received")) == list(range(8))


def test_training_that_goes_on_in_eval_mode_shows(job):
    done = job("""
        optimizer = adam(model := Net())
        for step, (x, gain, y) in enumerate(batches(4)):
            train(model, optimizer, [(x, gain, y)])
            if step == 1:
                with torch.no_grad():
                    model.eval()(x, gain)
    """)
    rows = Rows(done.capture)
    assert (list(rows.of("training_mode").values()), rows.of("evaluations")) == ([1, 1, 0, 0], {2: 1})
    assert list(rows.of("modal_modules_in_eval").values()) == [0, 0, 2, 2]


@pytest.mark.parametrize(("restores", "first"), [(True, 12), (False, 0)])
def test_a_resume_goes_on_with_the_optimizer_s_count_if_it_has_it(job, restores, first):
    code = """
        optimizer = adam(model := Net())
        if os.path.exists("last.pt"):
            saved = torch.load("last.pt")
            model.load_state_dict(saved[0])
            if sys.argv[1] == "True":
                optimizer.load_state_dict(saved[1])
        train(model, optimizer)
        torch.save([model.state_dict(), optimizer.state_dict()], "last.pt")
    """
    job(code, restores)
    root = job(code, restores).capture
    before, after = (Rows(root, launch=launch) for launch in (0, 1))
    assert list(after.of("loss")) == list(range(first, first + 12))
    assert after.of("optimizer_steps")[first] == first
    assert (before.of(".*last.pt"), after.of(".*last.pt")) == ({11: 12}, {first: 1, first + 11: first + 12})
    assert after.of("head.weight.initial", "l2")[first] != before.of("head.weight.initial", "l2")[0]


def test_a_new_model_with_a_new_optimizer_is_a_new_launch(job):
    done = job("""
        for fold in range(2):
            train(model := Net(), adam(model))
        train(model, adam(model), batches(2))
    """)
    assert list(Rows(done.capture, launch=1).of("loss")) == list(range(14))
    assert list(Rows(done.capture, launch=0).of("head.weight.grad")) == list(range(12))


@pytest.mark.parametrize("attention", ["fused", "written", "module"])
def test_attention_logits_and_module_outputs_are_sampled(job, attention):
    done = job(
        """
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.inner = nn.MultiheadAttention(8, 1, bias=False, batch_first=True)
                self.gate = nn.Linear(8, 8)

            def forward(self, x):
                q, k, v = F.linear(x, self.inner.in_proj_weight).chunk(3, -1)
                scores = q @ k.mT / 8**0.5
                gate = F.relu(out := self.gate(x))
                print(scores[0].max().item(), out.max().item())
                if sys.argv[1] == "module":
                    return self.inner(x, x, x)[0] * gate
                if sys.argv[1] == "fused":
                    return F.scaled_dot_product_attention(q, k, v) * gate
                return scores.softmax(-1) @ v * gate

        optimizer = adam(model := Attention())
        for step in range(130):
            optimizer.zero_grad()
            model(torch.randn(2, 5 + step % 3, 8)).pow(2).mean().backward()
            optimizer.step()
        """,
        attention,
    )
    rows, told = Rows(done.capture), np.loadtxt(done.folder / "stdout")
    surveys = [*range(10), *range(14, 100, 7), 116]
    for node, column in ((".*attention_logits", 0), ("gate", 1), ("relu@.*", 1)):
        assert rows.of(node) == pytest.approx({at: told[at, column] for at in surveys}, rel=1e-4)
    assert rows.catalog.declarations[rows.tensors(".*attention_logits")[0]].fact == Fact.ATTENTION_LOGITS


def test_a_traced_step_has_every_operator_with_its_arguments_module_and_line(job):
    done = job("train(model := Net(), adam(model))", trace="2,4-5")
    rows = Rows(done.capture)
    assert list(rows.of("block.norm/batch_norm.0")) == list(rows.of(r"cross_entropy\.0\.backward")) == [0, 2, 4, 5]
    norm, *_ = (each for each in rows.tensors("block.norm/batch_norm.0") if rows.catalog.tensors[each].io == "output")
    declared = rows.catalog.declarations[norm]
    assert (declared.role, declared.module, declared.output_of) == (Role.ACTIVATION, "block.norm", ("block.norm",))
    assert dict(declared.arguments)["eps"] == "1e-05"
    assert declared.frames[0].place == line_with("styles.py", "self.norm(self.fc(x))")
    feeders = [rows.catalog.tensors[each].node for each in declared.feeders]
    assert feeders == ["block.fc/linear.0", "block.norm.weight", "block.norm.bias"]


def test_a_trace_s_statistics_are_numpy_s(job):
    done = job(
        """
        import numpy
        optimizer = adam(model := nn.Linear(300, 700))
        y = (model(torch.randn(200, 300)).relu() - 0.5).T.log()
        numpy.save("y.npy", y.detach().numpy())
        y.nan_to_num(0, 0, 0).sum().backward()
        """,
        trace="0",
    )
    y, rows = np.load(done.folder / "y.npy").astype(float), Rows(done.capture)
    finite = y[np.isfinite(y)]
    expected = {"count": y.size, "nan": np.isnan(y).sum(), "negative": (finite < 0).sum(), "min": finite.min()}
    expected |= {"mean": finite.mean(), "sd": finite.std(), "abs_mean": abs(finite).mean(), "l2": math.hypot(*finite)}
    assert {name: rows.of(r"log\.0", name)[0] for name in expected} == pytest.approx(expected, rel=1e-9)


def test_a_watchpoint_sees_a_traced_step(job):
    root = job("train(model := Net(), adam(model))", trace="3").capture
    watchpoint = {"name": "w", "condition": "tensor_too_large", "nodes": ["block/log.0"], "max_gt": 0.1}
    (incident,) = checked(root, {"watchpoint": [watchpoint]}).incidents
    assert (incident.watchpoint, incident.source) == ("w", line_with("styles.py", "# origin: model"))


def test_the_step_in_which_gradients_vanish_is_traced_once(job):
    done = job("""
        optimizer = adam(model := nn.Sequential(nn.Linear(8, 4), nn.ReLU(), nn.Linear(4, 3)))
        for step, (x, _, y) in enumerate(batches(20)):
            model[0].bias.data -= 99 * (step == 13)
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    """)
    largest = Rows(done.capture).of(r"1/relu\.0")
    assert list(largest) == [0, 13] and largest[13] == 0 < largest[0]
