"""Who gets each request, and whose reply counts. Nothing here has I/O or a clock.

A *request* is what a client asked for. A *job* is one volunteer's attempt at it, so a request that
is moved has several jobs, one after another. A *slot* holds one choice while it is generated.

Both ends use these:

messages    what a volunteer and a gateway say to each other (protocols/work.md)
transcript  a reply as it travels, and the rules that it must keep

A volunteer runs these:

session     which jobs to take, and when to send what they make
share       how much of the link work may use while weights are moving

A gateway runs these, and so does the simulator:

policy      what the owner may choose, and what the gateway knows of the run
roster      the volunteers, and how far each is trusted
request     one request, and the queues in which requests wait
job         one attempt, with its transcript and its pace
routing     which volunteer gets a request, and when a job moves
verdicts    when the readings of a check show a cheat
rewards     when the trainer's rewards show a volunteer that selects its replies
accusing    whether the checks can be believed at the moment
check_queue which replies the checker reads next
board       the open jobs, and the slots that they take up
events      what goes into the dispatcher, and what comes out
intake      the open requests: letting them in, giving them jobs, and ending them
dispatcher  takes each request from its arrival to its end
"""
