"""The bugs that make no NaN, as far as each style shows them."""

import pytest

from tests.support.captured import Rows


@pytest.mark.parametrize("mode", ["PYNATIVE_MODE", "GRAPH_MODE"])
def test_a_validation_that_leaves_the_model_in_eval_mode(server, script, tmp_path, mode):
    code = f"""
        ms.set_context(mode=ms.{mode})
        net, loss_fn, optimizer = parts()
        train = cell(net, loss_fn, optimizer).set_train()
        for step, (x, y) in enumerate(batches(steps=9)):
            train(x, y)
            if step == 3:
                train.set_train(False)
                net(x)
    """
    assert [(each.kind, each.iteration) for each in server.run(tmp_path, script(code)).alerts()] == [("eval_mode", 4)]


def test_layers_behind_stop_gradient_are_named_and_an_unused_one_is_not(server, script, tmp_path):
    code = """
        class Detached(Net):
            def __init__(self):
                super().__init__()
                self.spare = nn.Dense(2, 2)

            def construct(self, x):
                return self.head(ops.stop_gradient(self.body(x)), x)

        step = functional(*parts(Detached))
        for x, y in batches(steps=30):
            step(x, y)
    """
    (incident,) = server.run(tmp_path, script(code)).alerts()
    assert incident.kind == "no_gradient" and "body" in incident.summary and "spare" not in incident.summary


def test_rectifiers_and_attention_logits_are_sampled(server, script, tmp_path):
    code = """
        class Attention(nn.Cell):
            def __init__(self):
                super().__init__()
                self.value = nn.Dense(2, 2)

            def construct(self, x):
                mask = ops.triu(ops.full((3, 3), -1e9, dtype=ms.float32), 1)
                return ops.relu(ops.softmax(x @ x.swapaxes(1, 2) + mask) @ self.value(x) - 100).sum()

        net = Attention()
        train = nn.TrainOneStepCell(net, nn.SGD(net.trainable_params(), 0.1))
        for step in range(3):
            train(ops.ones((2, 3, 2)) * step)
    """
    rows = Rows(server.run(tmp_path, script(code)).capture)
    assert rows.of("attention_logits") == {0: 0, 1: 2, 2: 8} and set(rows.of("attention_logits", "min").values()) == {0}
    assert rows.of("relu@job.py:.*") == {0: 0, 1: 0, 2: 0}
