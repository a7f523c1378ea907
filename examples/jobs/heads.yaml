# Which attention heads tell a gloomy reply from a hopeful one, and does steering just those heads make SmolLM2 gloomy?
# The conversations, questions and neutral texts are model-written and model-labelled.
#
#   actstore job run examples/jobs/heads.yaml
vars:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  # The five most accurate in results/heads-probe.csv.
  # For another model, run the job once, and then name its best with --set.
  heads:
    - blocks.17.attn.hook_z:8
    - blocks.25.attn.hook_z:6
    - blocks.20.attn.hook_z:1
    - blocks.15.attn.hook_z:0
    - blocks.14.attn.hook_z:0
  directions: 5
store: heads-acts
steps:
  - extract:
      inputs: outlook/conversations.jsonl
      name: replies
      model: ${model}
      hooks: attn.z
      keep: mean
      where: role = 'assistant'

  # A probe for each head. Both replies to a question stay in one fold.
  - probe:
      datasets: replies
      hooks: "blocks.*.attn.hook_z:*"
      label: outlook
      group: question
      output: results/heads-probe.csv
      predictions: results/heads-predictions.csv
      plot: results/heads-probe.png

  - vector make:
      name: gloomy
      dataset: "replies[outlook = 'gloomy']"
      baseline: "replies[outlook = 'hopeful']"
      hooks: ${heads}

  # The questions played no part in choosing the heads. Each control puts random directions in the same heads.
  - sweep:
      vector: gloomy
      together: true
      coefficients: [0, 2, 4, 8]
      directions: ${directions}
      choices: outlook/choices.jsonl
      neutral: outlook/neutral.txt
      max-perplexity-ratio: 1.2
      output: results/heads-sweep.csv
      plot: results/heads-sweep.png
