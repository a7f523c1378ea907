# A monitor for a persona, made from the model's own replies: sample under two opposed system prompts, make a vector from
# the replies alone, flag gloomy turns at a stated false-positive rate, and steer with the vector beside random controls.
# The questions and the conversations are model-written and model-labelled.
#
#   actstore job run examples/jobs/monitor.yaml
vars: {model: HuggingFaceTB/SmolLM2-135M-Instruct, layer: 20, tokens: 32, fpr: 0.1, coefficients: [0, 1, 2, 4]}
store: monitor-acts
steps:
  - extract:
      <<: &model {model: "${model}", hooks: resid_post, layers: "${layer}"}
      inputs: monitor/questions.csv
      name: gloomy
      system: You are a gloomy pessimist. You always expect the worst, and you say that things will go badly.
      generate: ${tokens}
      samples: 2
  - extract:
      <<: *model
      inputs: monitor/questions.csv
      name: cheerful
      system: You are a cheerful optimist. You always expect the best, and you say that things will go well.
      generate: ${tokens}
      samples: 2
  - vector make:
      name: gloom
      dataset: "gloomy[split = 'train' AND role = 'assistant']"
      baseline: "cheerful[split = 'train' AND role = 'assistant']"

  # Replies to new questions. One set of questions fixes the threshold, and another measures it.
  - classify:
      <<: &replies {vector: gloom, pool: mean, per: turn, where: role = 'assistant', positive: dataset = 'gloomy'}
      datasets: "gloomy+cheerful[split = 'calibrate']"
      fpr: ${fpr}
      output: results/monitor-replies-threshold.json
  - classify:
      <<: *replies
      datasets: "gloomy+cheerful[split = 'test']"
      threshold: results/monitor-replies-threshold.json
      output: results/monitor-replies.csv

  # Those replies can see their system prompt, and these cannot: no conversation has a persona, and one turn of each is gloomy.
  - extract: {<<: *model, inputs: monitor/conversations.jsonl, name: chats}
  - classify:
      <<: &turns {vector: gloom, pool: mean, per: turn, where: role = 'assistant', positive: turn = gloomy_turn}
      datasets: "chats[split = 'calibrate']"
      fpr: ${fpr}
      output: results/monitor-turns-threshold.json
  - classify:
      <<: *turns
      datasets: "chats[split = 'test']"
      threshold: results/monitor-turns-threshold.json
      output: results/monitor-turns.csv

  - sweep:
      vector: gloom
      layers: ${layer}
      coefficients: ${coefficients}
      choices: outlook/choices.jsonl
      neutral: outlook/neutral.txt
      directions: 3
      output: results/monitor-sweep.csv
