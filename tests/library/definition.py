"""The clustered method in plain float32, one head at a time: the definition to which the fast paths are held."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

Q_BLOCK, K_BLOCK = 128, 64
PLAN_DIMS = 16
TINY = 1e-30
BIAS_GROUP = 8  # query blocks that share one bias correction
GUARD_STEP = 1.5
AUDIT_ROWS = 256  # at least; fewer make the audit too noisy to guard with
NATURAL_MARGIN = 0.7


def cluster_order(x: Tensor, other: Tensor, block: int) -> Tensor:
    """Order the rows of `x` so that each run of `block` rows gives similar dot products with `other`."""
    x, other = (t / t.abs().max().clamp_min(TINY) for t in (x - x.mean(0), other[::8] - other.mean(0)))
    covariance = other.T @ other / len(other)
    ridge = 1e-3 * torch.eye(len(covariance), device=x.device)
    x = x @ torch.linalg.cholesky(covariance / covariance.diag().mean().clamp_min(TINY) + ridge)
    x = x @ torch.linalg.eigh(x[::8].T @ x[::8]).eigenvectors[:, -PLAN_DIMS:]
    order, segments = torch.arange(len(x), device=x.device), [(0, len(x))]
    while segments := [(a, b) for a, b in segments if b - a > block]:
        starts, stops = torch.tensor(segments, device=x.device).T[..., None]
        slots = starts + torch.arange(max(b - a for a, b in segments), device=x.device)
        valid = slots < stops
        rows = order[slots.clamp_max(len(x) - 1)]
        y = x[rows] * valid[..., None]
        y = (y - y.sum(1, keepdim=True) / (stops - starts)[..., None]) * valid[..., None]
        direction = y[:, :1].mT
        for _ in range(4):
            direction = F.normalize(y.mT @ (y @ direction), dim=1)
        along = (y @ direction)[..., 0].masked_fill(~valid, math.inf)
        order[slots[valid]] = rows.gather(1, along.argsort(dim=1, stable=True))[valid]
        middles = [a + math.ceil((b - a) / block) // 2 * block for a, b in segments]
        segments = [half for (a, b), m in zip(segments, middles, strict=True) for half in ((a, m), (m, b))]
    return order


def in_blocks(x: Tensor, block: int) -> tuple[Tensor, Tensor, Tensor]:
    """Zero-padded blocks (N, block, D), which rows are real (N, block, 1), and their count (N, 1)."""
    blocks, real = (F.pad(t, (0, 0, 0, -len(x) % block)).unflatten(0, (-1, block)) for t in (x, x[:, :1] * 0 + 1))
    return blocks, real, real.sum(1)


def clustered_attention(
    q: Tensor, k: Tensor, v: Tensor, q_order: Tensor, k_order: Tensor, density: float, limit: float
) -> tuple[Tensor, float, float]:
    """Return the output (L, D), the density used and the audit's error before the bias correction."""
    q, k, v = q[q_order] * q.shape[1] ** -0.5, (k - k.mean(0))[k_order], v[k_order]
    q_blocks, q_real, q_count = in_blocks(q, Q_BLOCK)
    k_blocks, k_real, k_count = in_blocks(k, K_BLOCK)
    k_mean, v_blocks = k_blocks.sum(1) / k_count, in_blocks(v, K_BLOCK)[0]
    k_variance = ((k_blocks - k_mean[:, None]) * k_real).square().sum(1) / k_count

    # A skipped block acts as one key: log sum exp(q.k) ~ log n + q.mean(k) + var(q.k) / 2.
    lift = ((q_blocks.square().sum(1) / q_count) @ k_variance.T / 2).clamp_max(math.log(K_BLOCK))
    pooled = q_blocks @ k_mean.T + (lift + k_count.log().T)[:, None]
    share = (pooled.softmax(2) * q_real).sum(1)
    share[:, 0] = math.inf  # the plan's heavy keys
    ranking = share.argsort(dim=1, descending=True, stable=True)

    def attend(queries: Tensor, pooled: Tensor, count: int) -> Tensor:
        kept = ranking[:, :count]
        exact = queries @ k_blocks[kept].flatten(1, 2).mT + k_real[kept].flatten(1).log()[:, None]
        tail = pooled.scatter(2, kept[:, None].expand(-1, queries.shape[1], -1), -math.inf)
        p_exact, p_tail = torch.cat([exact, tail], 2).softmax(2).split([exact.shape[2], tail.shape[2]], 2)
        return p_exact @ v_blocks[kept].flatten(1, 2) + p_tail @ (v_blocks.sum(1) / k_count)

    # The audit: a row or a few of each query block, attended exactly. Middle rows would flatter it, so positions vary.
    rows = min(Q_BLOCK, math.ceil(AUDIT_ROWS / len(q_blocks)))
    serial = torch.arange(len(q_blocks) * rows, device=q.device).view(-1, rows)
    audit = serial // rows, serial * 37 % q_count.long()
    truth = (q_blocks[audit] @ k.T).softmax(2) @ v
    count = max(1, round(density * len(k_blocks)))
    while True:
        residual = truth - attend(q_blocks[audit], pooled[audit], count)
        error = float(residual.norm() / truth.norm().clamp_min(TINY))
        if not limit or error <= limit or count == len(k_blocks):
            break
        count = min(len(k_blocks), math.ceil(count * GUARD_STEP))

    # The correction: a group's mean residual, shrunk by how much of it is the noise of its few rows.
    residuals, _, members = in_blocks(residual.flatten(0, 1), BIAS_GROUP * rows)
    mean = residuals.sum(1) / members
    signal = mean.square().sum(1, keepdim=True)
    noise = (residuals.square().sum((1, 2))[:, None] / members - signal) / (members - 1).clamp_min(1)
    bias = mean * (1 - noise / signal.clamp_min(TINY)).clamp(0, 1) * (members > 1)
    bias = bias.repeat_interleave(BIAS_GROUP, 0)[: len(q_blocks), None]
    out = (attend(q_blocks, pooled, count) + bias).flatten(0, 1)[: len(q)]
    return out[q_order.argsort()], count / len(k_blocks), error


def plan(q: Tensor, k: Tensor, v: Tensor, density: float) -> tuple[Tensor, Tensor]:
    """The query and key orders for one head: clustered, or natural where that audits clearly better."""
    # A few keys that draw much of the softmax (sinks) would vanish in a block's mean: they fill the first block.
    probes = q[torch.arange(AUDIT_ROWS, device=q.device) * 7919 % len(q)]
    mass = (probes @ k.T * q.shape[1] ** -0.5).softmax(1).sum(0)
    by_mass = mass.argsort(descending=True, stable=True)
    heavy, rest = by_mass[:K_BLOCK], by_mass[K_BLOCK:].sort().values
    in_place = torch.cat([heavy, rest])  # queries follow it too, so that a token and its own key share a block
    natural = in_place if len(q) == len(k) else torch.arange(len(q), device=q.device), in_place
    if not len(rest):
        return natural
    clustered = cluster_order(q, k[rest], Q_BLOCK), torch.cat([heavy, rest[cluster_order(k[rest], q, K_BLOCK)]])
    natural_error, clustered_error = (clustered_attention(q, k, v, *x, density, 0)[2] for x in (natural, clustered))
    return natural if natural_error < NATURAL_MARGIN * clustered_error else clustered
