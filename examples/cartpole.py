"""CartPole by REINFORCE. The environment and the learning both run on the device, in one call.

The cart's constants are those of Barto, Sutton and Anderson (1983).
"""

import graphc
from graphc import nn, optim, random

CARTS, STEPS, LONGEST = 256, 200, 500
GRAVITY, CART, POLE, HALF_LENGTH, FORCE, TICK = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02


def moved(state, action):
    _, speed, angle, spin = graphc.unstack(state, -1)
    sin, cos = graphc.sin(angle), graphc.cos(angle)
    push = ((2 * action - 1) * FORCE + POLE * HALF_LENGTH * spin**2 * sin) / (CART + POLE)
    turn = (GRAVITY * sin - cos * push) / (HALF_LENGTH * (4 / 3 - POLE * cos**2 / (CART + POLE)))
    thrust = push - POLE * HALF_LENGTH * turn * cos / (CART + POLE)
    return state + TICK * graphc.stack([speed, thrust, spin, turn], -1)


def is_upright(state):
    return (abs(state[..., 0]) < 2.4) & (abs(state[..., 2]) < 0.21)


def policy(state):
    return nn.dense(nn.dense(state, 32, activation="tanh", name="hidden"), 2, name="out")


def play(carry, _):
    state, is_up = carry
    action = random.categorical(policy(state))
    after = graphc.where(is_up[:, None], moved(state, action), state)
    return (after, is_up & is_upright(after)), (state, action, is_up)


g = graphc.Graph()
start = random.uniform(g, (CARTS, 4), -0.05, 0.05), g.ones(CARTS, "bool")
_, (states, actions, are_up) = graphc.scan(play, start, length=STEPS)
_, returns = graphc.scan(
    lambda later, is_up: (is_up + 0.98 * later,) * 2, g.zeros(CARTS), are_up, reverse=True
)
advantages = (returns - returns.mean(1, keepdims=True)) * are_up
chances = graphc.log_softmax(policy(graphc.stop_gradient(states)))
loss = -graphc.mean(graphc.take_along_axis(chances, actions[..., None])[..., 0] * advantages)
step = graphc.compile(are_up.sum(0).mean(), updates=optim.Adam(0.02).minimize(loss))
print("mean steps upright:", *step.loop(60).numpy()[::10].round())

_, steps = graphc.while_loop(
    lambda carry: is_upright(carry[0]),
    lambda carry: (moved(carry[0], graphc.argmax(policy(carry[0]))), carry[1] + 1),
    (random.uniform(g, 4, -0.05, 0.05), 0),
    max_steps=LONGEST,
)
print(f"its best guesses keep the pole up for {int(steps.eval())}")
