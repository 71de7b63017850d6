"""The examples, in a job that is running anyway. test_real_model.py has one with real weights."""

import copy
import sys
from unittest import mock

import torch

from .support import example, only


def _run(name, *options):
    with mock.patch.object(sys, "argv", [f"{name}.py", *options]):
        assert not example(name).main()


@only(multiple=2)
def check_training_follows_the_unsharded_loss(job):
    _run("train", "--steps", "50" if job.on_kernels else "10")


@only(multiple=2, gpu=True)
def check_compiled_training_follows_the_unsharded_loss(job):
    torch._dynamo.reset()
    _run("train", "--compile")


@only(multiple=2, gpu=True)
def check_a_llama_of_transformers_in_bf16(job):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 256}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=8, **sizes)
    whole, tokens = LlamaForCausalLM(config).to(job.device), torch.randint(256, (2, 37)).cuda()
    with torch.inference_mode():
        wanted = whole(tokens).logits
        allowed = 2 * (copy.deepcopy(whole).bfloat16()(tokens).logits - wanted).norm()
        for sequence_parallel in False, True:
            model = copy.deepcopy(whole).bfloat16()
            assert example("generate").parallelize(model, job.group, sequence_parallel)
            assert (model(tokens).logits - wanted).norm() < allowed


def check_the_expert_layer_matches_the_unsharded_layer(job):
    _run("expert_layer", "--fp8")


def check_the_all_to_all_writer_is_exact(job):
    _run("all_to_all")
