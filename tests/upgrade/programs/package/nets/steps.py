from flax import nnx


def loss_of(model, x):
    return (model(x) ** 2).mean()


@nnx.jit
def train_step(model, optimizer, x):
    model.train()
    loss, grads = nnx.value_and_grad(loss_of)(model, x)
    optimizer.update(grads)
    return model, loss


@nnx.jit
def eval_step(model, x):
    model.eval()
    return loss_of(model, x)
