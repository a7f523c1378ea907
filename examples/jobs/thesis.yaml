# Jorgensen's "Understanding and Controlling the Activations of Language Models" (2023), from extraction to steering,
# on the model-written corpus that comes with actstore. Replace the two inputs to use your own texts.
#
#   actstore job run examples/jobs/thesis.yaml
#   actstore job submit examples/jobs/thesis.yaml --store s3://BUCKET/PREFIX --wait
store: acts
steps:
  - extract: &extraction
      inputs: ../../actstore/commands/corpus/stories.jsonl
      name: stories
      model: gpt2
      hooks: [resid, attn_out, mlp_out]
  - extract: {<<: *extraction, inputs: ../../actstore/commands/corpus/prose.jsonl, name: prose}

  # Activations share a direction, at every layer and site. The thesis keeps position 0 and centres each row.
  - analyze cosine:
      <<: &as-in-the-thesis {keep-first: true, center-rows: true}
      datasets: [stories, prose]
      output: results/cosine.csv
      plot: results/cosine.png

  # Do the genres lie in different subspaces?
  - analyze spectrum:
      <<: *as-in-the-thesis
      datasets: &genres ["stories[genre = 'fantasy']", "stories[genre = 'scifi']", "stories[genre = 'sports']"]
      hooks: resid_post
      layers: &layer 6
      sample: 1000  # spectra compare only at equal row counts
      plot: results/spectrum.png
  - analyze reconstruction:
      <<: *as-in-the-thesis
      datasets: *genres
      fit: "stories[genre = 'fantasy']"
      hooks: resid_post
      layers: *layer
      k: 1-20
      plot: results/reconstruction.png
  - analyze tsne: {datasets: stories, hooks: resid_post, color: genre, plot: results/tsne.html}

  # Three vectors for one feature: its plain mean, less general text, and less all stories.
  - vector make: {name: plain, dataset: &fantasy "stories[genre = 'fantasy' and split = 'train']"}
  - vector make: {name: centred, dataset: *fantasy, baseline: prose}
  - vector make: {name: isolated, dataset: *fantasy, baseline: "stories[split = 'train']"}
  - vector tokens: {vector: plain, hooks: resid_post, output: results/tokens-plain.csv}
  - vector tokens: {vector: centred, hooks: resid_post, output: results/tokens-centred.csv}
  - vector tokens: {vector: isolated, hooks: resid_post, output: results/tokens-isolated.csv}

  # A dot product as a classifier, on texts that the vector was not made from.
  - classify:
      vector: isolated
      datasets: "stories[split = 'test']"
      positive: genre = 'fantasy'
      output: results/auc.csv
      plot: results/auc.png

  - steer:
      vector: centred
      prompts: [Yesterday I, The meeting began]
      layers: *layer
      coefficient: 2
      output: results/steered.csv
