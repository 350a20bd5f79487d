"""The dense maths in float64, differentiated by PyTorch. It shares no code with the package."""

import numpy as np
import torch


def leaf(array):
    return None if array is None else torch.tensor(array, dtype=torch.float64, requires_grad=True)


def gradient(tensor):
    return np.zeros(tensor.shape) if tensor.grad is None else tensor.grad.numpy()


def scores(hidden, weight, bias, softcap=None, temperature=1.0):
    """`weight` is [H, V]."""
    z = hidden @ weight if bias is None else hidden @ weight + bias
    return (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature


def targets(labels, token_weight=None, ignore_index=-100, shift=False, **_):
    """Valid labels, and weights that are 0 where a token does not count."""
    weight = np.ones(labels.shape) if token_weight is None else token_weight.astype(float)
    weight = weight * (labels != ignore_index)
    if shift:
        nothing = np.zeros((*labels.shape[:-1], 1), int)
        labels = np.concatenate([labels[..., 1:], nothing], -1)
        weight = np.concatenate([weight[..., 1:], nothing], -1)
    return torch.tensor(np.where(weight != 0, labels, 0)), torch.tensor(weight)


def reduce(losses, divisors, reduction):
    if reduction == "none":
        return losses
    if reduction == "sum" or not divisors.any():
        return losses.sum() * (reduction == "sum")
    return losses.sum() / divisors.sum()


def cross_entropy(
    s, labels, reduction="mean", class_weight=None, label_smoothing=0.0, z_loss=0.0, **options
):
    labels, weight = targets(labels, **options)
    by_class = torch.tensor(np.ones(s.shape[-1]) if class_weight is None else class_weight)
    log_p = s.log_softmax(-1)
    losses = -(1 - label_smoothing) * by_class[labels] * log_p.gather(-1, labels[..., None])[..., 0]
    if label_smoothing:
        losses = losses - label_smoothing * (by_class * log_p).mean(-1)
    losses = losses + z_loss * s.logsumexp(-1) ** 2
    return reduce(losses * weight, weight * by_class[labels], reduction)


def log_probs(s, labels, **options):
    """Stacked: log-probability, logsumexp, entropy."""
    labels, weight = targets(labels, **options)
    log_p = s.log_softmax(-1)
    entropy = -(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1)
    chosen = log_p.gather(-1, labels[..., None])[..., 0]
    return torch.stack([chosen, s.logsumexp(-1), entropy]) * weight


def distillation(s, t, labels, divergence="forward_kl", beta=0.5, reduction="mean", **options):
    weight = targets(labels, **options)[1]
    log_p, log_q = (x.log_softmax(-1).clamp(min=-1e30) for x in (s, t))

    def kl(a, b):
        return (a.exp() * (a - b)).sum(-1)

    if divergence == "jsd":
        log_m = torch.logaddexp(log_q + np.log(beta), log_p + np.log(1 - beta))
        losses = beta * kl(log_q, log_m) + (1 - beta) * kl(log_p, log_m)
    else:
        losses = kl(log_q, log_p) if divergence == "forward_kl" else kl(log_p, log_q)
    return reduce(losses * weight, weight, reduction)


def selected(s, labels, ids, ignore_index=-100, shift=False, **options):
    weight = targets(labels, ignore_index=ignore_index, shift=shift, **options)[1]
    if shift:
        ids = np.concatenate([ids[..., 1:, :], ids[..., :1, :]], -2)
    used = torch.tensor(ids != ignore_index) & (weight != 0)[..., None]
    found = s.log_softmax(-1).gather(-1, torch.tensor(ids) * used)
    return torch.where(used, found, 0) * weight[..., None]


def top_k_distillation(
    s, labels, log_q, ids, divergence="forward_kl", beta=0.5, tail=True, reduction="mean", **options
):
    """Token by token, over the distinct ids and perhaps one class for all the others."""
    weight = targets(labels, **options)[1] * torch.tensor((ids != -100).any(-1))
    losses = []
    for index in np.ndindex(labels.shape):
        if not weight[index]:
            losses.append(s[index].nan_to_num(0, 0, 0).sum() * 0)
            continue
        named = sorted(set(ids[index]) - {-100})
        others = [i for i in range(s.shape[-1]) if i not in named and s[index][i] > -np.inf]
        q = torch.tensor([np.exp(log_q[index][ids[index] == i]).sum() for i in named])
        scores = s[index][named]
        if tail and others:
            rest = (1 - q.sum()).clamp(min=1e-7 if divergence == "reverse_kl" else 0)
            q = torch.cat([q / q.sum().clamp(min=1), rest[None]])
            scores = torch.cat([scores, s[index][others].logsumexp(0)[None]])
        else:
            q = q / q.sum()
        log_p = scores.log_softmax(0)
        log_m = (beta * q + (1 - beta) * log_p.exp()).log()
        share, log_r = {"forward_kl": (1, log_p), "reverse_kl": (0, q.log()), "jsd": (beta, log_m)}[
            divergence
        ]
        loss = share * (q * (q.log() - log_r))[q > 0].sum()
        losses.append(loss + (1 - share) * (log_p.exp() * (log_p - log_r)).sum())
    return reduce(torch.stack(losses).reshape(labels.shape) * weight, weight, reduction)
