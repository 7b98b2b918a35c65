"""docs/examples/multi_input_ppo.py."""

import multi_input_ppo
import numpy as np
import pytest
import torch

import ppo


def test_encoder_restores_the_image_and_passes_the_vector_through():
    env = multi_input_ppo.Signpost()
    observation, _ = env.reset(seed=0)
    spaces = ppo.Spaces(env)
    encoder = multi_input_ppo.MultiInputEncoder(spaces, multi_input_ppo.Config(image_features=16))
    cnn_inputs = []
    encoder.encoders[0].cnn.register_forward_pre_hook(lambda module, inputs: cnn_inputs.extend(inputs))

    features = encoder(torch.from_numpy(spaces.encode(observation))[None])

    [images] = cnn_inputs
    np.testing.assert_array_equal(images[0, 0], observation["picture"][..., 0])
    assert features.shape == (1, 17)
    assert features[0, -1].item() == observation["rule"][0]


@pytest.mark.parametrize("actor_key", ["picture", "rule"])
def test_actor_reads_only_its_keys_and_the_critic_reads_all(actor_key):
    env = multi_input_ppo.Signpost()
    spaces = ppo.Spaces(env, actor_keys=[actor_key])
    agent = multi_input_ppo.MultiInputAgent(spaces, multi_input_ppo.Config(actor_keys=(actor_key,))).eval()
    observation = torch.from_numpy(spaces.encode(env.reset(seed=0)[0]))[None].requires_grad_()

    log_prob, _, value = agent(observation, torch.zeros(1, 1, dtype=torch.int64))

    def find_input_keys(output):
        [[gradient]] = torch.autograd.grad(output.sum(), observation)
        return [key for key, part in zip(env.observation_space, gradient.tensor_split([-1])) if part.any()]

    assert find_input_keys(log_prob) == [actor_key]
    assert find_input_keys(value) == ["picture", "rule"]
