# Where SmolLM2's Instruct model differs from its base, on the same model-written stories.
#
#   actstore job run examples/jobs/fine-tuning.yaml
vars: {base: HuggingFaceTB/SmolLM2-135M, tuned: HuggingFaceTB/SmolLM2-135M-Instruct, layers: "3,9,15,21,27,29", last: 29}
store: tuned-acts
steps:
  # The two models begin a text with different tokens, and rows can be paired only if all their tokens are the same.
  - extract: &texts
      inputs: ../../actstore/commands/corpus/stories.jsonl
      name: stories
      model: ${tuned}
      hooks: resid_post
      layers: ${layers}
      bos: <|endoftext|>
      limit: 32
  - extract: {<<: *texts, store: base-acts, model: "${base}"}

  # How much each layer has changed.
  - analyze similarity:
      dataset: stories
      other: &base [base-acts, stories]
      output: results/fine-tuning-layers.csv
      plot: results/fine-tuning-layers.png
      figure: differences

  # Whether the change is one shared direction, and which tokens it promotes.
  - analyze cosine: {datasets: stories, minus: *base, output: results/fine-tuning-cosine.csv}
  - vector make: {name: tuning, dataset: stories, minus: *base}
  - vector tokens: {vector: tuning, through: logits, output: results/fine-tuning-tokens.csv}

  # At the ends of some stories, the next tokens whose logits it raised most.
  - query:
      dataset: stories[from_end = 0]
      layers: ${last}
      through: logits
      minus: *base
      sample: 6
      strongest: 3
      output: results/fine-tuning-logits.csv
