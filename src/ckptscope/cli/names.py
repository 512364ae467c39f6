"""Names the commands, under the question that each answers."""

COMMANDS_BY_TASK = {
    "What is in it": (
        "inspect",
        "browse",
        "report",
        "manifest",
        "tree",
        "meta",
        "show",
        "stats",
        "tokens",
    ),
    "Is it sound": ("check", "history", "hash", "verify", "verify-run"),
    "How does it differ": ("diff",),
    "Change it": ("convert", "edit"),
}
COMMANDS = tuple(name for names in COMMANDS_BY_TASK.values() for name in names)
