# The first half of the tool recipe: a few steps that show the model what a call looks like. Then run grpo-tools.yaml.
output_dir: runs/sft-tools
model: {name: HuggingFaceTB/SmolLM2-135M-Instruct, chat_template_path: configs/tools/chat_template.jinja}
objective: {name: sft}
data: {train: configs/data/products-chats.jsonl, eval: configs/data/products-chats-eval.jsonl, max_length: 128}
optimizer: {learning_rate: 8e-5, schedule: constant}
train: {steps: 4, batch_size: 2}
