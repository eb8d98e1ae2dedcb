# A Llama, by default in the shape of the 7B one, for training from scratch.
#   graphc explain examples/llama.yaml --gpus 64 --parallel fully_sharded --precision bfloat16
#   graphc train examples/llama.yaml --data text.npz --batch 8 --arg layers=4 --arg width=256 --arg heads=4 --arg hidden=512 --arg time=128
graphc: 1
args: {layers: 32, width: 4096, heads: 32, hidden: 11008, vocabulary: 32000, time: 4096,
       recompute: false, init: {op: normal, std: 0.02}}
inputs:
  tokens: {shape: [batch, $time], dtype: int32}
  targets: {shape: [batch, $time], dtype: int32}  # the token that follows each
blocks:
  heads:
    in: [x]
    nodes:
      proj: {op: dense, in: [x], units: $width, bias: false, init: $init}
      by_head: {op: reshape, in: [proj], shape: [batch, $time, $heads, $width / $heads]}
      heads_first: {op: swapaxes, in: [by_head], axis1: 1, axis2: 2}
  rotated:
    in: [x, cos, sin]
    nodes:
      halves: {op: split, in: [x], indices_or_sections: 2, axis: -1}
      negated: {op: negative, in: [halves.1]}
      turned: {op: concat, in: [negated, halves.0], axis: -1}
      along: {op: multiply, in: [x, cos]}
      across: {op: multiply, in: [turned, sin]}
      sum: {op: add, in: [along, across]}
  layer:
    in: [x, cos, sin]
    nodes:
      attention_norm: {op: rms_norm, in: [x]}
      q: {op: heads, in: [attention_norm]}
      k: {op: heads, in: [attention_norm]}
      v: {op: heads, in: [attention_norm]}
      queries: {op: rotated, in: [q, cos, sin]}
      keys: {op: rotated, in: [k, cos, sin]}
      mixed: {op: attention, in: [queries, keys, v], is_causal: true}
      time_first: {op: swapaxes, in: [mixed], axis1: 1, axis2: 2}
      joined: {op: reshape, in: [time_first], shape: [batch, $time, $width]}
      o: {op: dense, in: [joined], units: $width, bias: false, init: $init}
      attended: {op: add, in: [x, o]}
      mlp_norm: {op: rms_norm, in: [attended]}
      gate: {op: dense, in: [mlp_norm], units: $hidden, bias: false, init: $init, activation: silu}
      up: {op: dense, in: [mlp_norm], units: $hidden, bias: false, init: $init}
      gated: {op: multiply, in: [gate, up]}
      down: {op: dense, in: [gated], units: $width, bias: false, init: $init}
      sum: {op: add, in: [attended, down]}
nodes:
  places: {op: arange, stop: $time, dtype: float32}
  pairs: {op: arange, stop: $width / $heads, step: 2, dtype: float32}
  exponents: {op: divide, in: [pairs, -$width / $heads]}
  frequencies: {op: pow, in: [10000.0, exponents]}
  twice: {op: concat, in: [frequencies, frequencies]}
  angles: {op: outer, in: [places, twice]}
  cosines: {op: cos, in: [angles]}
  sines: {op: sin, in: [angles]}
  embedded: {op: embedding, in: [tokens], num_embeddings: $vocabulary, embedding_dim: $width, init: $init}
  layers: {op: layer, in: [embedded, cosines, sines], repeat: $layers, recompute: $recompute}
  norm: {op: rms_norm, in: [layers]}
  logits: {op: dense, in: [norm], units: $vocabulary, bias: false, init: $init}
  next: {op: argmax, in: [logits], axis: -1}
  loss: {op: cross_entropy, in: [logits, targets]}
outputs: [next]
train: {minimize: loss, optimizer: {op: adamw, lr: 3e-4, max_grad_norm: 1}, batch: 64}
