"""The kinds of `[behavior]` table. A new kind is one module that subclasses `Behavior`, and one line in the union."""

from probestore.recipes.behaviors import abstention, bullets, choice, column, json_schema, perplexity, python, regex

AnyBehavior = (
    regex.RegexBehavior
    | choice.ChoiceBehavior
    | python.PythonBehavior
    | column.ColumnBehavior
    | bullets.BulletsBehavior
    | json_schema.JsonBehavior
    | abstention.AbstentionBehavior
    | perplexity.PerplexityBehavior
)
