"""Writes the example datasets beside this file: `python datasets/generate.py [FOLDER]`.

Every answer is computed, and no problem is in both a set and its `_test` file.
"""

import json
import math
import sys
from collections.abc import Callable
from fractions import Fraction
from itertools import combinations_with_replacement, cycle
from pathlib import Path
from random import Random

Row = dict[str, str]

NAMES = ["Ada", "Bo", "Chen", "Dara", "Emil", "Farah", "Gus", "Hana", "Ivo", "Jun"]
GOODS = ["pencils", "stamps", "marbles", "shells", "stickers", "buttons", "cards", "beads"]


def row(problem: str, thinking: str, solution: int | Fraction) -> Row:
    return {"problem": problem, "thinking": thinking, "solution": str(solution)}


def addition(a: int, b: int) -> Row:
    tens, ones = a // 10 * 10 + b // 10 * 10, a % 10 + b % 10
    return row(
        f"What is {a} + {b}?",
        f"The tens make {tens} and the ones make {ones}. {tens} + {ones} = {a + b}.",
        a + b,
    )


def boxes(rng: Random) -> Row:
    name, goods = rng.choice(NAMES), rng.choice(GOODS)
    count, size, gift = rng.randint(3, 9), rng.randint(6, 24), rng.randint(2, 17)
    total = count * size
    return row(
        f"{name} has {count} boxes of {size} {goods} and gives away {gift} {goods}. "
        "How many are left?",
        f"The boxes hold {count} × {size} = {total}. {total} - {gift} = {total - gift}.",
        total - gift,
    )


def product(rng: Random, low: int, high: int) -> Row:
    a, b = sorted(rng.sample([n for n in range(low, high) if "0" not in str(n)], 2))
    parts = [int(digit) * 10**place for place, digit in enumerate(reversed(str(b)))][::-1]
    working = ", ".join(f"{a} × {part} = {a * part}" for part in parts)
    return row(f"What is {a} × {b}?", f"{working}. These add up to {a * b}.", a * b)


def linear_equation(rng: Random) -> Row:
    x, right, gap, b = rng.randint(2, 30), rng.randint(2, 9), rng.randint(2, 9), rng.randint(1, 60)
    left, d = right + gap, gap * x + b
    return row(
        f"Solve for x: {left}x + {b} = {right}x + {d}.",
        f"Subtract {right}x and {b} from both sides: {gap}x = {d - b}. So x = {x}.",
        x,
    )


def discount(rng: Random) -> Row:
    price, cut = 100 * rng.randint(2, 30), 10 * rng.randint(1, 6)
    tax = 10 * rng.randint(1, 3)
    reduced = price * (100 - cut) // 100
    paid = reduced * (100 + tax) // 100
    return row(
        f"A bicycle costs ${price}. The shop takes {cut}% off, then adds {tax}% tax to the "
        "reduced price. How many dollars does the buyer pay?",
        f"{100 - cut}% of {price} is {reduced}. {100 + tax}% of {reduced} is {paid}.",
        paid,
    )


def ages(rng: Random) -> Row:
    older, younger = rng.sample(NAMES, 2)
    age, times, years = rng.randint(4, 16), rng.randint(2, 5), rng.randint(2, 15)
    later = (times + 1) * age + 2 * years
    return row(
        f"{older} is {times} times as old as {younger}. In {years} years their ages will add up "
        f"to {later}. How old is {older} now?",
        f"Today their ages add up to {later} - 2 × {years} = {(times + 1) * age}, which is "
        f"{times + 1} times {younger}'s age. So {younger} is {age} and {older} is {times * age}.",
        times * age,
    )


def shared_work(rng: Random) -> Row:
    a, b = sorted(rng.sample(range(2, 25), 2))
    rate = Fraction(1, a) + Fraction(1, b)
    return row(
        f"One pipe fills a tank in {a} hours and another in {b} hours. How many hours do they "
        "take together? Give a whole number or a fraction in lowest terms.",
        f"In an hour they fill 1/{a} + 1/{b} = {rate} of the tank, so they take {1 / rate}.",
        1 / rate,
    )


def series(rng: Random) -> Row:
    first, step, count = rng.randint(2, 40), rng.randint(3, 13), rng.randint(15, 60)
    last = first + step * (count - 1)
    total = sum(range(first, last + 1, step))
    return row(
        f"What is {first} + {first + step} + {first + 2 * step} + ... + {last}?",
        f"There are ({last} - {first}) / {step} + 1 = {count} terms. "
        f"Their sum is {count} × ({first} + {last}) / 2 = {total}.",
        total,
    )


def committee(rng: Random) -> Row:
    adults, children, size = rng.randint(5, 14), rng.randint(5, 14), rng.randint(3, 5)
    every, only_adults, only_children = (
        math.comb(n, size) for n in (adults + children, adults, children)
    )
    mixed = every - only_adults - only_children
    return row(
        f"A team of {size} is chosen from {adults} adults and {children} children. How many "
        "teams have at least one adult and at least one child?",
        f"There are C({adults + children}, {size}) = {every} teams. {only_adults} have only "
        f"adults and {only_children} only children, which leaves {mixed}.",
        mixed,
    )


def multiples(rng: Random) -> Row:
    limit, (a, b, c) = rng.randint(300, 3000), sorted(rng.sample([4, 6, 7, 9, 10, 15, 22], 3))
    singles = [limit // n for n in (a, b, c)]
    pairs = [limit // math.lcm(*pair) for pair in ((a, b), (a, c), (b, c))]
    triple = limit // math.lcm(a, b, c)
    count = sum(singles) - sum(pairs) + triple
    return row(
        f"How many integers from 1 to {limit} are divisible by at least one of {a}, {b} and {c}?",
        f"Multiples of each: {' + '.join(map(str, singles))} = {sum(singles)}. Multiples of each "
        f"pair's least common multiple: {' + '.join(map(str, pairs))} = {sum(pairs)}. Of all "
        f"three: {triple}. So {sum(singles)} - {sum(pairs)} + {triple} = {count}.",
        count,
    )


def power_remainder(rng: Random) -> Row:
    base, exponent = rng.randint(2, 19), rng.randint(20, 250)
    modulus = rng.choice([23, 29, 31, 37, 41, 43, 47, 53, 97])
    prefixes = [exponent >> shift for shift in reversed(range(exponent.bit_length()))]
    working = ", ".join(f"{base}^{n} ≡ {pow(base, n, modulus)}" for n in prefixes)
    return row(
        f"What is the remainder when {base}^{exponent} is divided by {modulus}?",
        f"Square repeatedly modulo {modulus}, multiplying by {base} for an odd power: {working}.",
        pow(base, exponent, modulus),
    )


def two_remainders(rng: Random) -> Row:
    small, large = sorted(rng.sample([7, 9, 11, 13, 16, 17, 19, 23, 25], 2))
    n = rng.randrange(large + 1, small * large)
    tried = range(n % large, n + 1, large)
    return row(
        f"What is the smallest positive integer that leaves remainder {n % small} when divided "
        f"by {small} and remainder {n % large} when divided by {large}?",
        f"The second condition allows {', '.join(map(str, tried))} and so on. Modulo {small} "
        f"these are {', '.join(str(t % small) for t in tried)}. The first to fit is {n}.",
        n,
    )


def recurrence(rng: Random) -> Row:
    terms = [rng.randint(1, 9), rng.randint(1, 9)]
    p, q, count = rng.randint(2, 4), rng.randint(2, 5), rng.randint(7, 11)
    while len(terms) < count:
        terms.append(p * terms[-1] - q * terms[-2] + len(terms) + 1)
    return row(
        f"A sequence has a(1) = {terms[0]}, a(2) = {terms[1]} and "
        f"a(n) = {p}a(n-1) - {q}a(n-2) + n. What is a({count})?",
        ", ".join(f"a({n}) = {term}" for n, term in enumerate(terms[2:], 3)) + ".",
        terms[-1],
    )


def divisor_sum(rng: Random) -> Row:
    powers = {p: rng.randint(1, 3) for p in sorted(rng.sample([2, 3, 5, 7, 11, 13], 3))}
    n = math.prod(p**k for p, k in powers.items())
    sums = [sum(p**i for i in range(k + 1)) for p, k in powers.items()]
    return row(
        f"What is the sum of all positive divisors of {n}?",
        f"{n} = {' × '.join(f'{p}^{k}' for p, k in powers.items())}. Add up each prime's powers "
        f"from 1, and multiply: {' × '.join(map(str, sums))} = {math.prod(sums)}.",
        math.prod(sums),
    )


TEMPLATES: list[Callable[[Random], Row]] = [  # from easy to hard
    boxes,
    lambda rng: product(rng, 11, 100),
    linear_equation,
    discount,
    ages,
    shared_work,
    series,
    committee,
    lambda rng: product(rng, 1111, 10000),
    two_remainders,
    multiples,
    recurrence,
    divisor_sum,
    power_remainder,
]


def reasoning_rows(rng: Random, count: int) -> list[Row]:
    rows: dict[str, Row] = {}
    templates = cycle(TEMPLATES)
    while len(rows) < count:
        made = next(templates)(rng)
        rows.setdefault(made["problem"], made)
    return list(rows.values())


def addition_rows(rng: Random, count: int) -> list[Row]:
    """Each unordered pair at most once, so a + b and b + a cannot straddle a split."""
    pairs = rng.sample(list(combinations_with_replacement(range(10, 100), 2)), count)
    return [addition(*rng.sample(pair, 2)) for pair in pairs]


def write(folder: Path) -> None:
    for name, make, train, test in (
        ("reasoning", reasoning_rows, 400, 100),
        ("addition", addition_rows, 400, 200),
    ):
        lines = [json.dumps(r, ensure_ascii=False) + "\n" for r in make(Random(0), train + test)]
        (folder / f"{name}.jsonl").write_bytes("".join(lines[:train]).encode())
        (folder / f"{name}_test.jsonl").write_bytes("".join(lines[train:]).encode())


if __name__ == "__main__":
    write(Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent)
