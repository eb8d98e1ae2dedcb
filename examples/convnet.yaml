# A small convolutional net for 28 x 28 images.
#   graphc train examples/convnet.yaml
# On Fashion-MNIST, from Debian's dataset-fashion-mnist (test accuracy 0.918 on an H200):
#   graphc train examples/convnet.yaml --data /usr/share/datasets/fashion-mnist --holdout /usr/share/datasets/fashion-mnist
# With the convolutions split by rows, and the large dense layer by units:
#   graphc train examples/convnet.yaml --on cuda:0/2 --parallel data --arg split_dense=true
graphc: 1
args: {channels: 32, split_dense: false}
inputs:
  image: {shape: [batch, 1, 28, 28]}
  digit: {shape: [batch], dtype: int32}
blocks:
  stage:
    in: [x]
    args: {channels: required}
    nodes:
      conv: {op: conv2d, in: [x], out_channels: $channels, kernel_size: 3, padding: 1, bias: false}
      norm: {op: batch_norm, in: [conv]}
      pool: {op: max_pool2d, in: [norm], kernel_size: 2}
      relu: {op: relu, in: [pool]}
nodes:
  scaled: {op: divide, in: [image, 255]}
  stages: {op: stage, in: [scaled], repeat: 2, each: {channels: [$channels, 2 * $channels]}}
  flat: {op: flatten, in: [stages]}
  all_rows: {op: replicate, in: [flat], when: $split_dense}
  hidden: {op: dense, in: [all_rows], units: 8 * $channels, activation: relu}
  by_units: {op: shard, in: [hidden.weight], axis: 1, when: $split_dense}
  dropped: {op: dropout, in: [hidden], p: 0.3}
  logits: {op: dense, in: [dropped], units: 10}
  loss: {op: cross_entropy, in: [logits, digit]}
  accuracy: {op: accuracy, in: [logits, digit]}
outputs: [logits]
train:
  data: data/mnist_5k.npz
  holdout: 0.2
  minimize: loss
  report: [accuracy]
  optimizer: {op: adam, lr: 5e-4}
  batch: 128
  epochs: 10
