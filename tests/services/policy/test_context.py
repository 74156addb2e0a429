"""The preceding sentences that the policy sends with each draft request."""

import itertools

from livesub import Livesub
from livesub.policy.committers import MAX_CONTEXT_BYTES
from tests.support.scripted import ScriptedDraftGenerator, create_scripted_container


async def collect_requests(tmp_path, text, **settings):
    generator = ScriptedDraftGenerator()
    rows = (f"{index * 0.4}\t{(index + 1) * 0.4}\t{word}\n" for index, word in enumerate(text.split()))
    (path := tmp_path / "words.tsv").write_text("".join(rows))
    async with Livesub(create_scripted_container(None, generator, **settings)) as livesub:
        async for _ in livesub.translate(path):
            pass
    return generator.requests


async def test_context_grows_by_each_sentence_and_restarts_at_its_limit(tmp_path):
    sentences = [f"This is the sentence with number {number}." for number in range(40)]
    requests = await collect_requests(tmp_path, " ".join(sentences))
    contexts = [list(request.context) for request in requests if not request.max_tokens]
    assert [context[-1].source for context in contexts[1:]] == sentences[:-1]
    assert all(pair.target == pair.source.upper() for context in contexts for pair in context)
    assert max(sum(pair.ByteSize() for pair in context) for context in contexts) <= MAX_CONTEXT_BYTES
    restarts = [later for earlier, later in itertools.pairwise(contexts) if later[:-1] != earlier]
    assert [len(context) for context in restarts] == [1]


async def test_blocked_words_are_masked_in_the_context(tmp_path):
    (blocklist := tmp_path / "blocklist.txt").write_text("darn\n")
    requests = await collect_requests(tmp_path, "That darn door is open. Close it.", blocklist=blocklist)
    [pair] = requests[-1].context
    assert "door" in pair.source
    assert "darn" not in str(pair).lower()


async def test_no_draft_is_requested_while_no_token_could_be_committed(tmp_path):
    requests = await collect_requests(tmp_path, "One two three four five six seven eight nine ten.", latency="high")
    assert min(len(request.source) for request in requests) > 5
