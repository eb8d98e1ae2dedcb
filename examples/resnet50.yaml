# ResNet-50, with the param names of timm and torchvision. The images are normalised as ImageNet's are.
#   hf download timm/resnet50.a1_in1k model.safetensors --local-dir .
#   graphc run examples/resnet50.yaml --weights model.safetensors --data images.npy
graphc: 1
args: {classes: 1000, width: 64, side: 224}
inputs:
  image: {shape: [batch, 3, $side, $side]}
  label: {shape: [batch], dtype: int32}
params:  # PyTorch keeps this weight transposed, so it is no `dense`
  fc.weight: {shape: [$classes, 32 * $width], init: {op: normal, std: 0.01}}
  fc.bias: {shape: [$classes], init: zeros}
blocks:
  bottleneck:
    in: [x]
    args: {inner: required, stride: 1, project: false}
    nodes:
      conv1: {op: conv2d, in: [x], out_channels: $inner, kernel_size: 1, bias: false}
      bn1: {op: batch_norm, in: [conv1]}
      act1: {op: relu, in: [bn1]}
      conv2: {op: conv2d, in: [act1], out_channels: $inner, kernel_size: 3, stride: $stride, padding: 1, bias: false}
      bn2: {op: batch_norm, in: [conv2]}
      act2: {op: relu, in: [bn2]}
      conv3: {op: conv2d, in: [act2], out_channels: 4 * $inner, kernel_size: 1, bias: false}
      bn3: {op: batch_norm, in: [conv3]}
      downsample.0: {op: conv2d, in: [x], out_channels: 4 * $inner, kernel_size: 1, stride: $stride, bias: false, when: $project}
      downsample.1: {op: batch_norm, in: [downsample.0], when: $project}
      sum: {op: add, in: [bn3, downsample.1]}
      act3: {op: relu, in: [sum]}
nodes:
  conv1: {op: conv2d, in: [image], out_channels: $width, kernel_size: 7, stride: 2, padding: 3, bias: false}
  bn1: {op: batch_norm, in: [conv1]}
  act1: {op: relu, in: [bn1]}
  pool: {op: max_pool2d, in: [act1], kernel_size: 3, stride: 2, padding: 1}
  layer1: {op: bottleneck, in: [pool], inner: $width, repeat: 3, first: {project: true}}
  layer2: {op: bottleneck, in: [layer1], inner: 2 * $width, repeat: 4, first: {project: true, stride: 2}}
  layer3: {op: bottleneck, in: [layer2], inner: 4 * $width, repeat: 6, first: {project: true, stride: 2}}
  layer4: {op: bottleneck, in: [layer3], inner: 8 * $width, repeat: 3, first: {project: true, stride: 2}}
  features: {op: global_avg_pool, in: [layer4]}
  head: {op: transpose, in: [fc.weight]}
  scores: {op: matmul, in: [features, head]}
  logits: {op: add, in: [scores, fc.bias]}
  class: {op: argmax, in: [logits], axis: 1}
  loss: {op: cross_entropy, in: [logits, label]}
  accuracy: {op: accuracy, in: [logits, label]}
outputs: [class, logits]
train: {minimize: loss, report: [accuracy], optimizer: {op: sgd, lr: 0.1, momentum: 0.9}, batch: 64}
