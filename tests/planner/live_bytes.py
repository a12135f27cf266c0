import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """The bytes of the tensors made under it that are still alive."""

    def __init__(self):
        super().__init__()
        self.now = self.peak = 0
        self._sizes, self._resize = {}, torch.UntypedStorage.resize_

    def __enter__(self):
        def resize(storage, size):  # which no operator sees
            if id(storage) in self._sizes:
                self.note(id(storage), size)
            return self._resize(storage, size)

        torch.UntypedStorage.resize_ = resize
        return super().__enter__()

    def __exit__(self, *error):
        del torch.UntypedStorage.resize_
        return super().__exit__(*error)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        given = {id(value.untyped_storage()) for value in tree_leaves((args, kwargs)) if torch.is_tensor(value)}
        for storage in {value.untyped_storage() for value in tree_leaves(result) if torch.is_tensor(value)}:
            if id(storage) not in given and not self._sizes.get(id(storage)):
                self.note(id(storage), storage.nbytes())
                weakref.finalize(storage, self.note, id(storage), 0)
        return result

    def note(self, key, size):
        self.now += size - self._sizes.get(key, 0)
        self._sizes[key], self.peak = size, max(self.peak, self.now)
