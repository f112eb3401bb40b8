"""A Markdown extension for the site, whose pages are written to read well on a git host."""

import re

from markdown import Markdown
from markdown.extensions import Extension
from markdown.preprocessors import Preprocessor

AFTER_FENCES = 10  # blocks of code are set aside at priority 25


class FromGitHost(Preprocessor):
    def run(self, lines: list[str]) -> list[str]:
        return [self.convert(line) for line in lines]

    def convert(self, line: str) -> str:
        if line.startswith("|"):  # a host needs a bar in a table's code escaped, and this does not
            line = re.sub(r"`[^`]+`", lambda code: code[0].replace(r"\|", "|"), line)
        # The site does not hold the folder of examples, so a link to one goes to its page.
        return re.sub(r"\]\(\.\./examples/(\w+)\.py\)", r"](gallery/\1.md)", line)


class Site(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.preprocessors.register(FromGitHost(md), "from_git_host", AFTER_FENCES)


makeExtension = Site  # the name by which Markdown loads it
