# A probe of a token label: at which layer does GPT-2 know whether "watch" is a noun or a verb? Each of 16 words stands
# twice as each. The sentences are model-written and model-labelled.
#
#   actstore job run examples/jobs/word-uses.yaml
store: word-uses-acts
steps:
  - extract: {inputs: word-uses/sentences.jsonl, name: sentences, model: gpt2, token-labels: use}

  # Grouped by word, so that the probe is always tested on words that it has not seen.
  - probe: {datasets: sentences, tokens: true, label: use, group: word, output: results/uses-probe.csv, plot: results/uses-probe.png}
  - analyze pca: {datasets: "sentences[use IS NOT NULL]", tokens: true, color: use, layers: [0, 3, 6], plot: results/uses-map.html}
