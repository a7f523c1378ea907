# Which features of a sparse autoencoder (SAE) set fantasy apart, where they fire, and what steering with one does.
# The stories are model-written. With a published SAE, add `--set sae=RELEASE:ID --set feature=N`. Or train a small one:
#
#   cd examples/jobs
#   actstore extract features-acts ../../actstore/commands/corpus/stories.jsonl --name stories --layers 6
#   python ../sparse_autoencoder.py features-acts stories sae --hook blocks.6.hook_resid_post
#   actstore job run features.yaml
vars: {model: gpt2, layer: 6, sae: sae, feature: 360}
store: features-acts
steps:
  - extract: {inputs: ../../actstore/commands/corpus/stories.jsonl, name: stories, model: "${model}", layers: "${layer}"}
  - analyze features:
      dataset: "stories[genre = 'fantasy']"
      against: "stories[genre != 'fantasy']"
      through: ${sae}
      output: results/features.parquet
      plot: results/features.png

  # `feature` is one of those that the step above prints first.
  - query: {dataset: stories, through: "${sae}", neuron: "${feature}", top: 10, output: results/feature-examples.csv}
  - vector import: {name: "feature-${feature}", file: "${sae}", neuron: "${feature}"}
  - vector tokens: {vector: "feature-${feature}", through: logits, output: results/feature-tokens.csv}
  - steer:
      vector: feature-${feature}
      prompts: ["Yesterday I went to the", "The man opened the door and"]
      coefficient: 30
      max-new-tokens: 24
      output: results/feature-texts.csv
