"""The life cycle of a session on a gateway. Each class owns those indented below it.

    SessionManager           admits sessions, applies those in the settings (`declared_sessions`), resumes those of a
                             stopped gateway (`failover`), and expires ended ones (`retention`)
      SessionController      operator commands; uses only the bus, so it reaches any gateway's sessions
      SessionContext         one admitted session: selects its input and watches its health (`session_monitor`)
        OutputSupervisor     one task per output
        SessionTask          the asyncio task that runs the session
          RunningSession     cuts the input into chunks (`chunking`), and moves the session through its states
            StatusWriter     stores the status record
            InputLog         appends the chunks to the bus
            WorkerSupervisor assigns the asr and policy workers, and replaces lost ones

The Python API starts at `SessionTask`, with a `Session` from `session_factory`.
"""
