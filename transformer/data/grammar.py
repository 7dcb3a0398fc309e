"""A small English-French grammar, in which each sentence has exactly one translation.

A word-for-word copy gets it wrong: French articles and adjectives agree with their noun, most
adjectives follow it, some go before it, and `le` and `la` lose their vowel before another.
"""

import functools
import random
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

SIZES = {"test": 500, "valid": 200, "train": 6000}

Word = TypeVar("Word")
Pair = tuple[str, str]


class Noun(NamedTuple):
    english: str
    french: str
    feminine: bool


class Adjective(NamedTuple):
    english: str
    masculine: str
    feminine: str


class Verb(NamedTuple):
    english: str
    singular: str
    plural: str


ANIMALS = (
    Noun("dog", "chien", False),
    Noun("cat", "chat", False),
    Noun("rabbit", "lapin", False),
    Noun("lion", "lion", False),
    Noun("bird", "oiseau", False),
    Noun("elephant", "éléphant", False),
    Noun("cow", "vache", True),
    Noun("goat", "chèvre", True),
    Noun("hen", "poule", True),
    Noun("turtle", "tortue", True),
    Noun("bee", "abeille", True),
    Noun("spider", "araignée", True),
)
THINGS = (
    Noun("book", "livre", False),
    Noun("hat", "chapeau", False),
    Noun("basket", "panier", False),
    Noun("tree", "arbre", False),
    Noun("house", "maison", True),
    Noun("car", "voiture", True),
    Noun("apple", "pomme", True),
    Noun("ladder", "échelle", True),
)
BEFORE = (
    Adjective("small", "petit", "petite"),
    Adjective("big", "grand", "grande"),
    Adjective("pretty", "joli", "jolie"),
)
AFTER = (
    Adjective("black", "noir", "noire"),
    Adjective("white", "blanc", "blanche"),
    Adjective("green", "vert", "verte"),
    Adjective("blue", "bleu", "bleue"),
    Adjective("red", "rouge", "rouge"),
    Adjective("yellow", "jaune", "jaune"),
)
VERBS = (
    Verb("see", "voit", "voient"),
    Verb("find", "trouve", "trouvent"),
    Verb("like", "aime", "aiment"),
    Verb("want", "veut", "veulent"),
    Verb("hide", "cache", "cachent"),
    Verb("draw", "dessine", "dessinent"),
)


@functools.cache
def sentences() -> dict[str, list[Pair]]:
    """The pairs of each split. They are the same on every machine, and none occurs twice."""
    chance = random.Random(0)
    pairs: dict[Pair, None] = {}
    while len(pairs) < sum(SIZES.values()):
        pairs[_sentence(chance)] = None
    # Shuffled, or the first split would take more than its share of the few short sentences.
    shuffled = iter(sorted(pairs, key=lambda _: chance.random()))
    return {split: [next(shuffled) for _ in range(size)] for split, size in SIZES.items()}


def noun_phrase(
    noun: Noun, plural: bool, definite: bool, before: Adjective | None, after: Adjective | None
) -> Pair:
    """A noun with its article and adjectives, in English and in French."""

    def agree(adjective: Adjective | None) -> list[str]:
        if adjective is None:
            return []
        return [(adjective.feminine if noun.feminine else adjective.masculine) + "s" * plural]

    adjectives = [adjective.english for adjective in (before, after) if adjective]
    english = " ".join([*adjectives, noun.english + "s" * plural])
    ending = "x" if noun.french.endswith("eau") else "s"
    french = " ".join([*agree(before), noun.french + ending * plural, *agree(after)])
    if plural:
        articles = ("the ", "les ") if definite else ("two ", "deux ")
    elif definite:
        articles = ("the ", "l'" if french[0] in "aeéiou" else "la " if noun.feminine else "le ")
    else:
        articles = ("an " if english[0] in "aeiou" else "a ", "une " if noun.feminine else "un ")
    return articles[0] + english, articles[1] + french


def _sentence(chance: random.Random) -> Pair:
    # Only `random()` is promised to give the same numbers in every version of Python.
    def pick(words: Sequence[Word]) -> Word:
        return words[int(chance.random() * len(words))]

    def phrase(nouns: Sequence[Noun], plural: bool) -> Pair:
        before = pick(BEFORE) if chance.random() < 0.35 else None
        after = pick(AFTER) if chance.random() < 0.5 else None
        return noun_phrase(pick(nouns), plural, chance.random() < 0.6, before, after)

    plural = chance.random() < 0.4
    subject, verb = phrase(ANIMALS, plural), pick(VERBS)
    thing = phrase(ANIMALS + THINGS, chance.random() < 0.4)
    english = f"{subject[0]} {verb.english}{'' if plural else 's'} {thing[0]}."
    french = f"{subject[1]} {verb.plural if plural else verb.singular} {thing[1]}."
    return english.capitalize(), french.capitalize()
