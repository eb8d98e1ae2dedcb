# GPT-2, with the param names of openai-community/gpt2. That file also holds masks, hence --partial.
#   graphc run examples/gpt.yaml --weights model.safetensors --partial --data tokens.npy
#   graphc train examples/gpt.yaml --data text.npz --arg layers=4 --arg width=256 --arg heads=4 --arg vocabulary=256
graphc: 1
args: {layers: 12, width: 768, heads: 12, vocabulary: 50257, positions: 1024,
       dropout: 0.0, recompute: false, init: {op: normal, std: 0.02}}
inputs:
  tokens: {shape: [batch, time], dtype: int32}
  targets: {shape: [batch, time], dtype: int32}  # the token that follows each
blocks:
  self_attention:
    in: [x]
    nodes:
      c_attn: {op: dense, in: [x], units: 3 * $width, init: $init}
      by_head: {op: reshape, in: [c_attn], shape: [batch, time, 3, $heads, $width / $heads]}
      heads_first: {op: permute_dims, in: [by_head], axes: [2, 0, 3, 1, 4]}
      qkv: {op: unstack, in: [heads_first]}
      mixed: {op: attention, in: [qkv.0, qkv.1, qkv.2], is_causal: true}
      time_first: {op: swapaxes, in: [mixed], axis1: 1, axis2: 2}
      joined: {op: reshape, in: [time_first], shape: [batch, time, $width]}
      c_proj: {op: dense, in: [joined], units: $width, init: $init}
      dropped: {op: dropout, in: [c_proj], p: $dropout}
  mlp:
    in: [x]
    nodes:
      c_fc: {op: dense, in: [x], units: 4 * $width, init: $init}
      gelu: {op: gelu, in: [c_fc], approximate: tanh}
      c_proj: {op: dense, in: [gelu], units: $width, init: $init}
      dropped: {op: dropout, in: [c_proj], p: $dropout}
  layer:
    in: [x]
    nodes:
      ln_1: {op: layer_norm, in: [x]}
      attn: {op: self_attention, in: [ln_1]}
      attended: {op: add, in: [x, attn]}
      ln_2: {op: layer_norm, in: [attended]}
      mlp: {op: mlp, in: [ln_2]}
      sum: {op: add, in: [attended, mlp]}
nodes:
  places: {op: arange, stop: time}
  wte: {op: embedding, in: [tokens], num_embeddings: $vocabulary, embedding_dim: $width, init: $init}
  wpe: {op: embedding, in: [places], num_embeddings: $positions, embedding_dim: $width, init: $init}
  embedded: {op: add, in: [wte, wpe]}
  h: {op: layer, in: [embedded], repeat: $layers, recompute: $recompute}
  ln_f: {op: layer_norm, in: [h]}
  head: {op: transpose, in: [wte.weight]}
  logits: {op: matmul, in: [ln_f, head]}
  next: {op: argmax, in: [logits], axis: -1}
  loss: {op: cross_entropy, in: [logits, targets]}
outputs: [next]
train: {minimize: loss, optimizer: {op: adamw, lr: 3e-4, max_grad_norm: 1}, batch: 8}
