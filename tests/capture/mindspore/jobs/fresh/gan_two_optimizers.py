"""A discriminator that is sure of itself, under a logarithm of the job's own."""

import mindspore as ms
import numpy as np
from mindspore import nn, ops
from ms_kit import fingerprint

ms.set_seed(0)
rng = np.random.default_rng(0)

generator = nn.SequentialCell(nn.Dense(2, 8), nn.Tanh(), nn.Dense(8, 4)).set_train()
critic = nn.SequentialCell(nn.Dense(4, 1, weight_init="ones"), nn.Sigmoid()).set_train()
generator.update_parameters_name("generator.")
first, second = nn.SGD(critic.trainable_params(), 0.01), nn.SGD(generator.trainable_params(), 0.01)


def critic_loss(real, noise):
    on_real = ops.log(critic(real)).mean()  # origin 3
    return -on_real - ops.log(1 - critic(generator(noise))).mean()


def generator_loss(noise):
    return (1 - critic(generator(noise))).mean()


for step in range(5):
    real, noise = ms.Tensor(rng.normal(size=(8, 4)) - 900 * (step == 3), ms.float32), ops.randn(8, 2)
    first(ms.value_and_grad(critic_loss, None, first.parameters)(real, noise)[1])
    second(ms.grad(generator_loss, None, second.parameters)(noise))
fingerprint(generator, critic)
