"""The kernels of expert dispatch and combine. shoal/ep/_direct_kernels.py launches them.

Every call is a series of *exchanges*. In one, a rank writes into its *outbox* for each rank, posts them all, waits
for all its *inboxes*, and reads them (signals.py). The first exchange of a dispatch carries each rank's choice of
experts (routing.py). Rows move in *windows*, which are ranges of tokens that fit an outbox
(dispatch.py and combine.py).

A *prefix* has an int64 for each token, and one more at the end. Its low half counts the earlier tokens that go from
one rank to another, and its high half the experts that those tokens have there. The sender's prefixes are `sent`,
and the receiver's `got`. So both know where a row lies in a message, which needs no index.

A parameter that is an address may be 0 for a tensor that the call does not have.
"""
