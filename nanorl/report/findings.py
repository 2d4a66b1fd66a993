"""What a log shows. Each rule looks at the numbers, and yields a finding if it has one.

An alarm needs action. A note is worth knowing. A fine thing only looks alarming.
"""

from dataclasses import replace

from nanorl.report import glossary, learning_rules, machinery_rules
from nanorl.report.evidence import Finding
from nanorl.report.logs import UNKNOWN_LIBRARY, Log

LEVELS = ("alarm", "note", "fine")


def findings(log: Log) -> list[Finding]:
    found = []
    for rule in (*learning_rules.RULES, *machinery_rules.RULES):
        for finding in rule(log):
            evidence = finding.evidence
            if log.source == UNKNOWN_LIBRARY and finding.kind != "too_few_steps":
                evidence += " This assumes that the log's names mean what they do in nanorl."
            advice = glossary.in_their_words(finding.advice, log.source)
            found.append(replace(finding, evidence=evidence, advice=advice))
    return sorted(found, key=lambda finding: LEVELS.index(finding.level))
