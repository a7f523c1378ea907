# A corpus that grows, and whose labels are corrected afterwards. The model reads each review once. The reviews are
# model-written and model-labelled, and four of the first week's labels are wrong on purpose.
#
#   actstore job run examples/jobs/reviews.yaml
store: reviews-acts
steps:
  - extract: {inputs: reviews/week1.csv, name: week1, model: gpt2, layers: 8}
  - analyze spectrum: {datasets: week1}

  # The union's spectrum merges the first week's cached statistics, so only the second week is read.
  - extract: {inputs: reviews/week2.csv, name: week2, layers: 8}
  - analyze spectrum: {datasets: week1+week2, plot: results/reviews-spectrum.png}

  - probe: {datasets: week1+week2, label: mood, output: results/reviews-before.csv}
  - annotate: {name: week1, table: reviews/corrections.csv, on: id, overwrite: true}
  - probe: {datasets: week1+week2, label: mood, output: results/reviews-after.csv}

  # One dataset of both weeks, with the corrected labels, in a store of its own.
  - copy: {dataset: week1+week2, destination: reviews-copy-acts, name: reviews}
