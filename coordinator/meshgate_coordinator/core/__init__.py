"""The rules, as a state machine: no I/O, no clock, no randomness, no gRPC.

An event and the time go into the `Registry`. What follows from it gathers in `Effects`: records to
write, then messages to send. The caller must not send a message before the records gathered with
it, and all earlier ones, are stored. That one duty is why nothing acknowledged is ever lost.

Follow a join through:

    registry     finds the job, or keeps the joiner waiting until there is one
    job          takes the member in, and forms and ends generations
      charter      may it state that about the job?
      gate         is its model the job's?
      roster       who is here, who is away, who is retired
      seating      who gets which ranks
    generation   one assignment of ranks, and the calls made within it
      waits        calls that wait for other ranks
      checks, meetings, values, ids, progress

Only what cannot be said again is stored. A member repeats its Hello and its open calls on every new
stream, so waiting members and waiting calls live in memory alone, and a join costs no write.
"""
