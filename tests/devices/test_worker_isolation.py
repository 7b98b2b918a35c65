"""Tensors stay in the main process, and envs stay in their workers."""

import multiprocessing.connection
import pickle
import pickletools

import pytest
from support import read_checkpoint, select_env, train_short


@pytest.mark.portability
def test_no_tensor_and_no_env_crosses_a_pipe(any_script, monkeypatch):
    """NativeHandle cannot be pickled, and fails outside the process that created it."""
    messages = []
    connection_class = getattr(multiprocessing.connection, "PipeConnection", multiprocessing.connection.Connection)
    send, receive = connection_class.send_bytes, connection_class.recv

    def record_send(connection, message):
        messages.append(pickle.loads(message))
        send(connection, message)

    def record_receive(connection):
        messages.append(receive(connection))
        return messages[-1]

    monkeypatch.setattr(connection_class, "send_bytes", record_send)
    monkeypatch.setattr(connection_class, "recv", record_receive)
    train_short(any_script, num_workers=1, **select_env(any_script, "NativeHandle"))
    arguments = [argument for message in messages for _, argument, _ in pickletools.genops(pickle.dumps(message))]
    assert len(messages) > 64
    assert not any(isinstance(argument, str) and argument.startswith("torch") for argument in arguments)
    assert read_checkpoint()["step"] == 64
