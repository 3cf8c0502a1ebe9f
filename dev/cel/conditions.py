"""Which writes the guard, the stale-write policy and the repair policy are run for.

Each condition may let too much through, and never too little. The chart gives them the names `live` and
`sent`, for the labels before and after, and `own`, for the writer's pause, which is '' for the operator.

A loop over a node's labels costs about as much as a whole hook that has none, so the usual write pays for
one. It is a `filter`, which the API server runs faster than an `exists`.
"""

from dev.cel.pieces import Piece, cel

_IS_DEPLOY = cel("k.startsWith($DEPLOY_PREFIX)")
_CHANGED_OR_REMOVED = "live.filter(k, sent[?k] != live[?k])"

_WAS_SET = cel("($is_deploy || k == $MIG_CONFIG) && live[k] != ''", is_deploy=_IS_DEPLOY)
_OVERWRITES = cel("$was_set && sent[?k].orValue('') != ''", was_set=_WAS_SET)
_DELETES_OPT_OUT = cel("$is_deploy && live[k] == 'false' && !(k in sent)", is_deploy=_IS_DEPLOY)
_RESTARTS_UPGRADE = cel("""
    sent[?$UPGRADE_STATE].orValue('') == $UPGRADE_REQUIRED &&
    !(live[?$UPGRADE_STATE].orValue('') in $STATES_BEFORE_UPGRADE + [$UPGRADE_REQUIRED])
""")

# Besides a plain pause or resume, the managers write '' to labels that are absent, and the MIG manager more.
_IS_HARMLESS = cel("""
    live[?k].orValue('') == '' ?
      sent[?k].orValue('') == '' || own == $MIG_PAUSE && sent[k] in ['true', own] :
      live[k] in ['true', own] && sent[?k].orValue('') in ['true', own]
""")
# Only a write that changes the number of labels, or removes one, can have added one.
_MANAGER_STRAYS = cel(
    """
    [$changed].exists(changed,
      (size(sent) == size(live) && changed.all(k, k in sent) ?
        changed : changed + sent.filter(k, !(k in live)))
        .exists(k, $is_deploy &&
          !$is_harmless))
    """,
    changed=_CHANGED_OR_REMOVED,
    is_deploy=_IS_DEPLOY,
    is_harmless=_IS_HARMLESS,
)

_GUARD_HAS_A_SAY = cel(
    """
    own == '' ?
      $changed.exists(k, $was_set) ||
      $restarts_upgrade :
    own == $VGPU_PAUSE ?
      ($changed + sent.filter(k, !(k in live))).exists(k, k.startsWith('nvidia.com/')) :
    $manager_strays
    """,
    changed=_CHANGED_OR_REMOVED,
    was_set=_WAS_SET,
    restarts_upgrade=_RESTARTS_UPGRADE,
    manager_strays=_MANAGER_STRAYS,
)
_IS_STALE = cel(
    """
    $changed.exists(k,
      $overwrites) ||
    $restarts_upgrade
    """,
    changed=_CHANGED_OR_REMOVED,
    overwrites=_OVERWRITES,
    restarts_upgrade=_RESTARTS_UPGRADE,
)
_MAY_NEED_REPAIR = cel(
    """
    own == '' ?
      $changed.exists(k, $deletes_opt_out) :
    own == $VGPU_PAUSE ||
    $manager_strays
    """,
    changed=_CHANGED_OR_REMOVED,
    deletes_opt_out=_DELETES_OPT_OUT,
    manager_strays=_MANAGER_STRAYS,
)

CONDITIONS = (
    Piece(
        "guardHasASay",
        "A rule of the guard may fire, or the operator removes a setting, which is recorded. The vGPU device "
        "manager is not filtered, as even its plain pause is repaired while another manager is stopping it.",
        _GUARD_HAS_A_SAY,
    ),
    Piece("isStale", "The operator would be denied this write.", _IS_STALE),
    Piece("mayNeedRepair", "A rule that repairs may fire.", _MAY_NEED_REPAIR),
    Piece(
        "hasNewTrace",
        "The repair policy has changed this very request. A stored trace names an older version of the node.",
        cel(r"""
            object.metadata.?annotations[?$TRACE_KEY].orValue('')
              .startsWith($TRACE_START + oldObject.metadata.?resourceVersion.orValue('') + '\n')
        """),
    ),
    Piece(
        "isRepairProbe",
        "`gpuwarden doctor` probes the repair policy. Any request that is no dry run pays for one field.",
        cel("request.dryRun && object.metadata.?labels[?$PROBE_KEY].hasValue()"),
    ),
)
