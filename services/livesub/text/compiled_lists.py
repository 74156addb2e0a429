"""A session's glossary and blocklist, compiled off the event loop and shared by its workers."""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from livesub.runtime.thread_executor import ThreadExecutor
from livesub.text.blocklist import Blocklist
from livesub.text.glossary import Glossary
from livesub.v1.messages_pb2 import Session, Term

MAX_INLINE_ENTRIES, CACHE_SIZE = 50, 8


class CompiledLists(NamedTuple):
    glossary: Glossary
    blocklist: Blocklist


async def compile_lists(session: Session) -> CompiledLists:
    if len(session.glossary) + len(session.blocklist) <= MAX_INLINE_ENTRIES:
        return CompiledLists(Glossary(session.glossary), Blocklist(session.blocklist))

    return await _get_executor().run_job(lambda: _compile_or_reuse(_ByIdentity(session)))


@dataclass(frozen=True, eq=False)
class _ByIdentity:
    session: Session

    def __hash__(self) -> int:
        return id(self.session)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other.session is self.session


@functools.lru_cache(CACHE_SIZE)
def _compile_or_reuse(key: _ByIdentity) -> CompiledLists:
    terms = tuple(term.SerializeToString(deterministic=True) for term in key.session.glossary)
    return CompiledLists(_compile_glossary(terms), _compile_blocklist(tuple(key.session.blocklist)))


_compile_blocklist = functools.lru_cache(CACHE_SIZE)(Blocklist)


@functools.lru_cache(CACHE_SIZE)
def _compile_glossary(terms: tuple[bytes, ...]) -> Glossary:
    return Glossary(map(Term.FromString, terms))


@functools.cache
def _get_executor() -> ThreadExecutor:
    return ThreadExecutor("lists", may_hang=True)
