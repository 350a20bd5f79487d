"""The two row passes of distillation, for a student p, a teacher q and a reference r.

`Divergence` in `kernels/interface.py` defines r.
"""

import triton
import triton.language as tl

from paddle_tp.kernels.cuda.tiles import exp, own_rows, scores, weighted, write_gradient

FORWARD, REVERSE, MIXTURE = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
_PER_ROW = ["count", "p_max", "p_log_sum", "q_max", "q_log_sum"]


@triton.jit
def log_probs(head: tl.tuple, normaliser: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tuple:
    s, slope = scores(head, row, column)
    return s - normaliser[0] - normaliser[1], slope


@triton.jit
def log_mixture(log_p: tl.tensor, log_q: tl.tensor, log_shares: tl.tuple) -> tl.tensor:
    a = log_p + log_shares[0]
    b = log_q + log_shares[1]
    return tl.maximum(a, b) + tl.log(1 + exp(-tl.abs(a - b)))


@triton.jit(do_not_specialize=_PER_ROW)
def divergence(
    student: tl.tuple,
    teacher: tl.tuple,
    count: tl.tensor,
    p_max: tl.tensor,
    p_log_sum: tl.tensor,
    q_max: tl.tensor,
    q_log_sum: tl.tensor,
    log_shares: tl.tuple,
    KIND: tl.constexpr,
    out_teacher: tl.tensor,
    out_student: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, live = own_rows(tl.program_id(0), count, ROWS)
    of_p = (tl.load(p_max + row), tl.load(p_log_sum + row))
    of_q = (tl.load(q_max + row), tl.load(q_log_sum + row))
    teacher_term = tl.zeros((ROWS, BLOCK), tl.float32)
    student_term = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, student.width, BLOCK):
        column = start + tl.arange(0, BLOCK)[None, :]
        log_p = log_probs(student, of_p, row, column)[0]
        log_q = log_probs(teacher, of_q, row, column)[0]
        if KIND == FORWARD:
            log_r = log_p
        elif KIND == REVERSE:
            log_r = log_q
        else:
            log_r = log_mixture(log_p, log_q, log_shares)
        if KIND != REVERSE:
            teacher_term += weighted(exp(log_q), log_q - log_r)
        if KIND != FORWARD:
            student_term += weighted(exp(log_p), log_p - log_r)
    tl.store(out_teacher + row, tl.sum(teacher_term, 1, keep_dims=True), live)
    tl.store(out_student + row, tl.sum(student_term, 1, keep_dims=True), live)


@triton.jit
def gradient_entries(
    terms: tl.tuple, student: tl.tuple, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    of_p, of_q, log_shares, mean, scale = terms[0]
    log_p, slope = log_probs(student, of_p, row, column)
    log_q = log_probs(terms[1], of_q, row, column)[0]
    if terms[2] == FORWARD:
        g = exp(log_p) - exp(log_q)
    elif terms[2] == REVERSE:
        g = weighted(exp(log_p), log_p - log_q - mean)
    else:
        g = weighted(exp(log_p), log_p - log_mixture(log_p, log_q, log_shares) - mean)
    return g * scale * slope


@triton.jit(do_not_specialize=[*_PER_ROW, "student_term", "scales"])
def gradient(
    student: tl.tuple,
    teacher: tl.tuple,
    count: tl.tensor,
    p_max: tl.tensor,
    p_log_sum: tl.tensor,
    q_max: tl.tensor,
    q_log_sum: tl.tensor,
    log_shares: tl.tuple,
    KIND: tl.constexpr,
    target: tl.tuple,
    student_term: tl.tensor,
    scales: tl.tensor,
    factor: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, live = own_rows(tl.program_id(0), count, ROWS)
    of_p = (tl.load(p_max + row), tl.load(p_log_sum + row))
    of_q = (tl.load(q_max + row), tl.load(q_log_sum + row))
    values = (of_p, of_q, log_shares, tl.load(student_term + row), tl.load(scales + row) * factor)
    write_gradient(gradient_entries, (values, teacher, KIND), student, target, row, live, BLOCK)
