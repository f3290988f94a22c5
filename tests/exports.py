"""Networks for the tests of exports and of the MLflow model."""

from pathlib import Path

import torch

from trainers._darknet.architecture import read_architecture
from trainers._darknet.cfg import parse_cfg
from trainers._export.samples import generated_pictures
from trainers._network.network import Network, network_input


@torch.no_grad()
def lively_network(text, size=None):
    """Untrained, but with statistics that keep the signal alive to the heads, so that outputs follow the picture."""
    architecture = read_architecture(parse_cfg(text, Path("net.cfg")), size)
    network = Network(architecture).place(torch.device("cpu"))
    generator = torch.Generator().manual_seed(0)
    for block in network.blocks.values():
        if block.norm:
            block.norm.momentum = 1
            block.norm.weight.uniform_(0.3, 0.7, generator=generator)
        block.stored()[0].uniform_(-0.5, 0.5, generator=generator)
    network(network_input(torch.from_numpy(generated_pictures(architecture.input, 8)), torch.device("cpu")))
    return network.eval()


def write_network(folder, text, network=None):
    (folder / "net.cfg").write_text(text)
    (folder / "net.weights").write_bytes((network or lively_network(text)).weights(0).to_bytes())
    return folder / "net.cfg", folder / "net.weights"
