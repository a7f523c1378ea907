# From conversations to a control vector for llama.cpp: make SmolLM2's replies gloomy, and check that the vector does
# more than a random direction. The conversations, questions and neutral texts are model-written and model-labelled.
#
#   actstore job run examples/jobs/outlook.yaml
store: outlook-acts
steps:
  - extract:
      inputs: outlook/conversations.jsonl
      name: chats
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      hooks: resid_post
      layers: &layers [10, 15, 20]

  # Each question has a hopeful and a gloomy reply, so the difference of their means holds little but the outlook.
  - vector make:
      name: gloomy
      dataset: "chats[outlook = 'gloomy' AND role = 'assistant']"
      baseline: "chats[outlook = 'hopeful' AND role = 'assistant']"

  # The questions are new, and each has two answers that differ in one word.
  - sweep:
      vector: gloomy
      layers: *layers
      coefficients: [0, 1, 2, 4]
      choices: outlook/choices.jsonl
      neutral: outlook/neutral.txt
      controls: true
      max-perplexity-ratio: 1.2
      output: results/outlook-sweep.csv
      plot: results/outlook-sweep.png

  # This is the setting that the sweep recommends.
  - steer:
      vector: gloomy
      <<: &setting {layers: 20, coefficient: 2}
      prompts: ["I am getting married in May.", "How will my first day at work go?"]
      temperature: 0
      max-new-tokens: 24
      output: results/outlook-replies.csv
  - vector export: {vector: gloomy, <<: *setting, output: results/gloomy.gguf}
