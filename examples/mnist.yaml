# A 784-1024-10 network for handwritten digits:  graphc train examples/mnist.yaml
graphc: 1
seed: 0
inputs:
  image: {shape: [batch, 784], dtype: float32}
  digit: {shape: [batch], dtype: int32}
nodes:
  scaled: {op: divide, in: [image, 255]}
  hidden: {op: dense, in: [scaled], units: 1024, activation: relu}
  logits: {op: dense, in: [hidden], units: 10}
  loss: {op: cross_entropy, in: [logits, digit]}
  accuracy: {op: accuracy, in: [logits, digit]}
outputs: [logits]
train:
  data: data/mnist_5k.npz
  holdout: 0.2
  minimize: loss
  report: [accuracy]
  optimizer: {op: sgd, lr: 0.1, momentum: 0.9}
  batch: 128
  epochs: 10
