"""Fine-tune all-MiniLM-L6-v2 to tell cooking from astronomy, in mixed precision."""

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import torch_anygpu

torch_anygpu.enable()  # only needed beside a usable CUDA, XPU or MPS device

TOPICS = {
    "cooking": ["Simmer the sauce.", "Knead the dough well.", "Season the soup with salt."],
    "astronomy": ["The comet has a long tail.", "Mars has two moons.", "That galaxy is a spiral."],
}

torch.manual_seed(0)
name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(TOPICS)).to("anygpu")
batch = tokenizer(
    [text for texts in TOPICS.values() for text in texts], padding=True, return_tensors="pt"
).to("anygpu")
labels = torch.tensor([label for label, texts in enumerate(TOPICS.values()) for _ in texts], device="anygpu")

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
scaler = torch.amp.GradScaler("anygpu", init_scale=1024)
model.train()
for step in range(6):
    with torch.autocast("anygpu", torch.float16):
        loss = model(**batch, labels=labels).loss
    optimizer.zero_grad()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    print(f"step {step}: loss {loss.item():.3f}")

model.eval()
for text in ("Bake it for an hour.", "Jupiter rises at dusk."):
    scores = model(**tokenizer(text, return_tensors="pt").to("anygpu")).logits
    print(f"{text} -> {list(TOPICS)[scores.argmax()]}")
