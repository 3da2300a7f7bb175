"""Requests whose answers mostly repeat their prompts. They stay fixed, and nothing is tuned on them."""

_PROSE = (
    "The harbour office opens at seven on weekdays and at nine on Saturdays. Visitors who arrive by boat "
    "should report to the office before they go ashore. Fresh water is available on every pontoon, and fuel "
    "can be bought at the end of the north pier. Please keep dogs on a lead, and take your rubbish with you.",
    "Dear Ms Okafor, thank you for your letter of 3 March. We are sorry that your order arived late and that "
    "one of the plates was broken. We have sent a replacment today, and it should reach you within five "
    "days. You do not need to return the broken plate. Yours sincerely, the customer service team.",
    "Heat the oven to 180 degrees. Mix the flour, the sugar and the butter until the mixture looks like "
    "crumbs. Slice the apples and put them in a dish with a little cinnamon. Spread the crumbs over the "
    "apples and bake for forty minutes, until the top is golden. Serve warm with cream.",
    "The committee met on Tuesday to discuss the new library. Members agreed that the building should open "
    "in the spring, and that the children's section should be on the ground floor. The treasurer said that "
    "the budget was tight but sufficent. The next meeting will be held on the first Tuesday of June.",
)
_CODE = (
    "def average(numbers):\n    total = 0\n    for number in numbers:\n        total += number\n"
    "    if len(numbers) == 0:\n        return 0\n    return total / len(numbers)\n",
    "class Stack:\n    def __init__(self):\n        self.items = []\n\n    def push(self, item):\n"
    "        self.items.append(item)\n\n    def pop(self):\n        return self.items.pop()\n\n"
    "    def is_empty(self):\n        return len(self.items) == 0\n",
    "def count_words(path):\n    counts = {}\n    with open(path) as f:\n        for line in f:\n"
    "            for word in line.split():\n                counts[word] = counts.get(word, 0) + 1\n"
    "    return counts\n",
    '{\n  "name": "weather-station",\n  "version": "1.4.2",\n  "port": 8080,\n'
    '  "sensors": ["wind", "rain"],\n'
    '  "interval_seconds": 30,\n  "log_level": "info",\n  "storage": {"path": "data", "keep_days": 14}\n}\n',
)
_PROSE_TASKS = (
    'Copy this text, but replace "Saturdays" with "Sundays":',
    "Correct the spelling mistakes in this letter, and change nothing else:",
    'Copy this recipe, but replace "apples" with "pears":',
    "Fix the spelling in this text, and return the whole text:",
)
_CODE_TASKS = (
    "Rename the variable total to result in this code:",
    "Add a method named peek to this class, and return the whole class:",
    "Add a docstring to this function:",
    "Change the port to 9090 in this file, and return the whole file:",
)

PROMPTS = [
    *(f"{task}\n\n{text}" for task, text in zip(_PROSE_TASKS, _PROSE, strict=True)),
    *(f"{task}\n\n```\n{code}```" for task, code in zip(_CODE_TASKS, _CODE, strict=True)),
]
