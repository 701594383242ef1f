"""Whether builds still end their turn and don't loop, which a mean KL can hide.

python -m tools.chats SOURCE BUILD...

Each answers the same model-written prompts greedily, in transformers, as the source does first.
"""

from pathlib import Path

import torch
import typer

from firefly_bridge.evaluation import built_candidate
from firefly_bridge.running.runner import Runner
from firefly_bridge.running.variants import Candidate
from firefly_bridge.running.whole import whole_model
from firefly_bridge.texts.samples import Chat, Message
from orcasaq.artifact.reader import BuildReader

MOST_TOKENS = 128
PHRASE_TOKENS = 4
LOOPING_SHARE = 0.4  # Of an answer's phrases, which it has said before.
PROMPTS = Path(__file__).with_name("chat_prompts.txt")


def is_looping(answer: list[int]) -> bool:
    phrases = [tuple(answer[start : start + PHRASE_TOKENS]) for start in range(len(answer) - PHRASE_TOKENS + 1)]
    return len(phrases) - len(set(phrases)) > LOOPING_SHARE * len(phrases)


def answers_of(runner: Runner, candidate: Candidate, prompts: list[str]) -> list[list[int]]:
    """Each without the token that ends it, so one of MOST_TOKENS didn't end."""
    tokenizer = runner.tokenizer
    end = tokenizer.eos_token_id
    chats = [Chat((Message("user", prompt),)).rendered(tokenizer, for_reply=True) for prompt in prompts]
    inputs = tokenizer(chats, add_special_tokens=False, padding=True, padding_side="left", return_tensors="pt")
    with whole_model(runner, candidate) as model:
        ids: torch.Tensor = model.generate(**inputs, max_new_tokens=MOST_TOKENS, do_sample=False, eos_token_id=end)
    answers = ids[:, inputs.input_ids.shape[1] :].tolist()
    return [answer[: answer.index(end)] if end in answer else answer for answer in answers]


def main(source: str, builds: list[Path], show: bool = False) -> None:
    runner = Runner.open(source)
    prompts = PROMPTS.read_text().splitlines()
    candidates: dict[str, Candidate] = {"source": {}}
    for build in builds:
        candidates[str(build)] = built_candidate(runner, BuildReader(build))
    for name, candidate in candidates.items():
        answers = answers_of(runner, candidate, prompts)
        ended = sum(len(answer) < MOST_TOKENS for answer in answers)
        print(f"{name}: {ended} of {len(answers)} end their turn, and {sum(map(is_looping, answers))} loop", flush=True)
        for answer in answers if show else ():
            print(f"  {runner.tokenizer.decode(answer)!r}")


if __name__ == "__main__":
    typer.run(main)
