"""The commands that list a site's settings."""

# sacctmgr's usual fields, and those that it prints only if asked. Without ParentName, fair share has no tree.
_QOS_FIELDS = (
    "Name,Priority,GraceTime,Preempt,PreemptExemptTime,PreemptMode,Flags,UsageThreshold,UsageFactor,GrpTRES,GrpTRESMins,"
    "GrpTRESRunMins,GrpJobs,GrpSubmit,GrpWall,MaxTRES,MaxTRESPerNode,MaxTRESMins,MaxWall,MaxTRESPU,MaxJobsPU,"
    "MaxSubmitPU,MaxTRESPA,MaxTRESRunMinsPA,MaxTRESRunMinsPU,MaxJobsPA,MaxSubmitPA,MinTRES,MinPrioThreshold,"
    "GrpJobsAccrue,MaxJobsAccruePU,MaxJobsAccruePA,LimitFactor"
)
_ASSOCIATION_FIELDS = (
    "Cluster,Account,User,Partition,ParentName,Share,Priority,GrpJobs,GrpTRES,GrpSubmit,GrpWall,GrpTRESMins,MaxJobs,"
    "MaxTRES,MaxTRESPerNode,MaxSubmit,MaxWall,MaxTRESMins,QOS,DefaultQOS,GrpTRESRunMins,MinPrioThreshold,ID,"
    "GrpJobsAccrue,MaxJobsAccrue"
)

CONFIG = ("scontrol", "show", "config")
NODES = ("scontrol", "-a", "show", "nodes")
PARTITIONS = ("scontrol", "-a", "show", "partitions")
QOS = ("sacctmgr", "-P", "show", "qos", f"format={_QOS_FIELDS}")
ASSOCIATIONS = ("sacctmgr", "-P", "show", "assoc", f"format={_ASSOCIATION_FIELDS}")
SHARES = ("sshare", "-a", "-P", "-o", "Account,User,Partition,RawShares,RawUsage,GrpTRESRaw")
# These three also take a period.
EVENTS = ("sacctmgr", "-P", "show", "event", "format=NodeName,TimeStart,TimeEnd,State,Reason")
SIZES = ("sacctmgr", "-P", "show", "event", "Event=Cluster", "format=TimeStart,TimeEnd,ClusterNodes,TRES")
RESERVATIONS = ("sacctmgr", "-P", "show", "reservation", "format=Cluster,Name,Flags,NodeName,Assoc,TRES,Start,End")
