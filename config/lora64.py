"""The LoRA recipe that most tutorials teach: python finetune.py config/lora64.py --base ... --data ... --out_dir ..."""

method = "lora"
rank = 64
alpha = 128
dropout = 0.05
targets = ["q", "k", "v", "o"]
lr = 2e-4
schedule = "cosine"
warmup = 0.03
epochs = 3
batch_size = 16  # 4 x 4; rows are packed, so how they are split changes nothing
seq_len = 2048
