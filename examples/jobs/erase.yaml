# Erase at one block the direction that tells fantasy stories from sports stories. How much of the genre does a probe
# find at that block, and at each later one? The stories are model-written and model-labelled. On GPT-2 the AUC
# on 20 test stories falls from 1 to 0.53 at block 3, and is back at 0.92 one block later.
#
#   actstore job run examples/jobs/erase.yaml
#   actstore job run examples/jobs/erase.yaml --set block=6 --set layers=6-11
vars:
  model: gpt2
  block: 3
  layers: 3-11  # that block, and the later ones
store: erase-acts
steps:
  - extract: &stories
      inputs: ../../actstore/commands/corpus/stories.jsonl
      name: plain
      model: ${model}
      hooks: resid_post
      layers: ${layers}
      keep: mean

  # The test stories play no part in the direction, nor in any probe.
  - vector make:
      name: genre-at-${block}
      dataset: "plain[genre = 'fantasy' AND split = 'train']"
      baseline: "plain[genre = 'sports' AND split = 'train']"
      layers: ${block}
  - extract:
      <<: *stories
      name: erased-at-${block}
      steer: genre-at-${block}
      steer-layers: ${block}
      mode: ablate

  - probe:
      datasets: "plain[genre <> 'scifi' AND split = 'train']"
      test: "plain[genre <> 'scifi' AND split = 'test']"
      label: genre
      output: results/erase-plain.csv

  # At the erased block, the training genres now have one mean, so a linear probe has nothing to go by.
  - probe:
      datasets: "erased-at-${block}[genre <> 'scifi' AND split = 'train']"
      test: "erased-at-${block}[genre <> 'scifi' AND split = 'test']"
      label: genre
      output: results/erase-at-${block}.csv
  - plot:
      results: [results/erase-plain.csv, "results/erase-at-${block}.csv"]
      output: results/erase-at-${block}.png
