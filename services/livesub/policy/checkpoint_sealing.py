"""Encrypts the text in a checkpoint, since commits are public and that text is neither masked nor muted."""

import contextlib

from nacl.exceptions import CryptoError
from nacl.secret import Aead

from livesub.v1.messages_pb2 import Commit


def seal_checkpoint(checkpoint: Commit.Checkpoint, key: bytes) -> None:
    text = Commit.Checkpoint(accepted=checkpoint.accepted, carried=checkpoint.carried, held=checkpoint.held)
    if key and (data := text.SerializeToString()):
        checkpoint.sealed = bytes(Aead(key).encrypt(data))
        for field, _ in text.ListFields():
            checkpoint.ClearField(field.name)


def unseal_checkpoint(checkpoint: Commit.Checkpoint, key: bytes) -> None:
    """With another key the text is lost, and the open sentence starts again."""
    if sealed := checkpoint.sealed:
        checkpoint.ClearField("sealed")
        with contextlib.suppress(CryptoError):
            checkpoint.MergeFromString(Aead(key).decrypt(sealed))
