# A contrast between replies: where does SmolLM2 tell a hopeful reply from a gloomy one? Only the mean of each reply's
# tokens is stored. The conversations are model-written and model-labelled.
#
#   actstore job run examples/jobs/replies.yaml
store: replies-acts
steps:
  - extract:
      inputs: outlook/conversations.jsonl
      name: replies
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      hooks: resid_post
      layers: [0, 5, 10, 15, 20]
      keep: mean
      where: role = 'assistant'

  # Both replies to a question stay in one fold.
  - probe: {datasets: replies, label: outlook, group: question, output: results/replies-probe.csv, plot: results/replies-probe.png}
  - analyze pca: {datasets: replies, color: outlook, plot: results/replies-map.html}

  # The vector is made from 24 questions, and scored on the other 8.
  - vector make:
      name: gloomy
      dataset: "replies[outlook = 'gloomy' AND question < 24]"
      baseline: "replies[outlook = 'hopeful' AND question < 24]"
  - classify: {vector: gloomy, datasets: "replies[question >= 24]", positive: outlook = 'gloomy', output: results/replies-auc.csv}
