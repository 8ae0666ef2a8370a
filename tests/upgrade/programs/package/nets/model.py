import jax.numpy as jnp
from flax import nnx


class Mlp(nnx.Module):
    def __init__(self, width, *, rngs):
        self.linear = nnx.Linear(width, width, rngs=rngs)
        self.dropout = nnx.Dropout(rate=0.2, rngs=rngs)

    def __call__(self, x):
        return self.dropout(jnp.tanh(self.linear(x)))


class Block(nnx.Module):
    def __init__(self, width, *, rngs):
        self.attention = nnx.MultiHeadAttention(
            num_heads=2,
            in_features=width,
            dropout_rate=0.1,
            decode=False,
            rngs=rngs,
        )
        self.mlp = Mlp(width, rngs=rngs)

    def __call__(self, x):
        x = x + self.attention(x)
        return x + self.mlp(x)


class Transformer(nnx.Module):
    def __init__(self, width, depth, *, rngs):
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.blocks = [Block(width, rngs=rngs) for _ in range(depth)]

    def __call__(self, x):
        x = self.dropout(x)
        for block in self.blocks:
            x = block(x)
        return x
