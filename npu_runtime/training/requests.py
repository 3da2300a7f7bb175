"""Requests that make a model write varied text. Left to itself, it keeps returning to a few subjects."""

import random

# Each {} takes a word from the model's own vocabulary, and each {n} a number.
_ABOUT_WORDS = (
    "What is {}, and what has it to do with {}?",
    "Who or what is {}?",
    "When and where did {} begin?",
    "Explain {} to a beginner.",
    "Tell me about the history of {} and {}.",
    "Compare {} with {}.",
    "Give me advice on {}. I care most about {}.",
    "List some facts about {}.",
    "How does {} work?",
    "Why does {} matter for {}?",
    "Write a news report that mentions {}, {} and {}.",
    "Write an encyclopedia entry that mentions {} and {}.",
    "Write a short story with the words {}, {} and {}.",
    "Write a blog post about {} and {}.",
    "Write a review of {}.",
    "Write a Python function that deals with {} and {}.",
    "Write a program about {}, and explain it.",
    "Describe {} as JSON, with several fields.",
    "Make up a word problem about {} with the numbers {n} and {n}, and solve it.",
    "There are {n} of {} and {n} of {}. What follows if each costs {n}? Reason step by step.",
    "Write a few sentences about {} in another language, and then in English.",
)
_ABOUT_PASSAGES = (
    "{}\n\nSummarise this.",
    "What are the main points of this text?\n\n{}",
    "Say this in other words:\n\n{}",
    "{}\n\nAsk a question about this text, and answer it.",
    "{}\n\nExplain this in simple terms.",
    "Continue this text:\n\n{}",
    "{}\n\nWhat is your opinion of this?",
)

# Kinds of request that none of the above asks for. A head is checked on their answers, and never learns them.
OTHER_KINDS = (
    "Write an email to my landlord: the heating has been broken since Monday.",
    "Draft a polite reply that declines a job offer from a bakery.",
    "Write a cover letter for a post as a night nurse.",
    "Write a SQL query that finds the customers who ordered nothing last year.",
    "Give me a shell command that deletes empty folders, and say what each flag does.",
    "Write a poem about a ferry in fog.",
    "Write a toast for my sister's wedding.",
    "Give me a recipe for lentil soup for six people.",
    "Plan three rainy days in Lisbon with two small children.",
    "Pretend that you are a lighthouse keeper in 1890. What did you do today?",
    "Write a dialogue between a mechanic and a customer who doubts the bill.",
    "My laptop turns off after ten minutes. What should I check?",
    "Is this complaint angry, sad or calm, and why? 'The parcel came a week late, and nobody apologised.'",
    "Write the terms of a contract for renting a bicycle.",
    "Suggest names for a shop that repairs violins, each with a slogan.",
    "Write the minutes of a meeting about a leaking school roof.",
)


def about_words(words: list[str], source: random.Random) -> str:
    template = source.choice(_ABOUT_WORDS)
    while "{n}" in template:
        template = template.replace("{n}", str(round(2 ** source.uniform(1, 9))), 1)
    return template.format(*source.choices(words, k=template.count("{}")))


def about_passage(passage: str, source: random.Random) -> str:
    return source.choice(_ABOUT_PASSAGES).format(passage)
