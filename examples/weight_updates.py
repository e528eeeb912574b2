"""A trainer writes its weights into two samplers after every step. The second sampler joins late.

    python examples/weight_updates.py

Only the trainer's metadata travels outside Shoal. A sampler sends its own in a notification.
"""

import json
import multiprocessing

import torch

from shoal.p2p import Agent, Blocks, Peer

STEPS, LATE_STEP = 5, 3
PROBE = torch.linspace(-1, 1, 64)


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 64))


def sampler(name: str, trainers_metadata: bytes) -> None:
    model = make_model().requires_grad_(False)
    with Agent(name) as agent:
        for key, tensor in model.state_dict().items():
            agent.register(tensor, key, writable=True)
        trainer = agent.add_peer(trainers_metadata)
        agent.notify(trainer, agent.metadata())
        # The trainer writes only after this sampler's answer, so the weights never change in mid-use.
        while (version := agent.notifications(timeout=600)[0].message) != b"stop":
            agent.notify(trainer, json.dumps({"version": int(version), "sample": model(PROBE).tolist()}))


def main() -> None:
    torch.manual_seed(0)
    model, context = make_model(), multiprocessing.get_context("spawn")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    processes = []
    with Agent("trainer") as agent:
        weights = Blocks.join(agent.register(tensor, key) for key, tensor in model.state_dict().items())
        samplers: dict[Peer, Blocks] = {}
        for step in range(1, STEPS + 1):
            if step in (1, LATE_STEP):
                name = f"sampler {len(samplers) + 1}"
                processes.append(
                    context.Process(target=sampler, args=(name, agent.metadata([])), daemon=True)
                )
                processes[-1].start()
                peer = agent.add_peer(agent.notifications(timeout=600)[0].message)
                samplers[peer] = Blocks.join(peer[key] for key in model.state_dict())

            optimizer.zero_grad()
            inputs = torch.randn(32, 64)
            (model(inputs) - inputs).square().mean().backward()
            optimizer.step()

            for transfer in [agent.write(weights, theirs, notify=str(step)) for theirs in samplers.values()]:
                transfer.wait()
            answers = {}
            while len(answers) < len(samplers):
                answers |= {
                    sender: json.loads(message) for sender, message in agent.notifications(timeout=600)
                }
            for name, answer in sorted(answers.items()):
                torch.testing.assert_close(torch.tensor(answer["sample"]), model(PROBE))
                print(f"{name} samples as the trainer does with version {answer['version']}")
        for peer in samplers:
            agent.notify(peer, "stop").wait()
    for process in processes:
        process.join()


if __name__ == "__main__":
    main()
