# The keys that affect masks, with the values of `balanced`. A preset overrides some of them.
seed: 0
int8: true            # run the networks in 8-bit integers on an x86 CPU; false uses floats

detector:
  model: facebook/detr-resnet-50  # any transformers detector or a folder; null finds nobody
  size: 448           # px: the detector sees as many pixels as a 16:9 frame this tall
  tiles: 1            # also look at n×n overlapping tiles, for very small people
  turns: true         # now and then also look sideways and upside down for new people
  min_score: 0.9      # one detection this sure starts a track; weaker ones must add up to it
  interval: 0.5       # s between looks while something changes that nobody known explains
  max_interval: 4.0   # s between looks when nothing does
  key_frames: 8       # it also looks after this many key frames, so more often in a crowd; null never
  stir: 6             # pixels of a 160×90 thumbnail that must change to count as something
  faint: 0.3          # score: weaker detections are ignored
  likely: 0.5         # score from which a detection that is left out is stored
  certain: 0.97       # score that a detection needs if it is sideways, or lies on known people
  match: 0.4          # box IoU at which a detection is a track's
  duplicate: 0.7      # box IoU at which two detections are one
  close_up: 0.25      # share of the frame from which overlapping boxes are one person, and add up
  small: 0.18         # a person's longer side, as a share of √(the frame's area), that calls for zoom
  zoom: 1.35          # times `size` if anyone is small; 2×2 tiles if most are half that; null never
  turned_scale: 0.57  # a sideways look's resolution, as a share of `size`
  turned_overlap: 0.3 # share of a sideways box that upright ones may cover, for it to count

keyframes:
  model: facebook/sam2.1-hiera-tiny  # any SAM 2.1 size or a folder; null uses the paper's templates
  size: [384, 256]    # px: a window's height and width, multiples of 32
  margin: 0.22        # added on each side of a person, as a share of their longer side
  memories: 3         # key frames that SAM reads: the first, and the nearest
  crowd: 6            # among this many people, those who do not stand out get smaller windows; null never
  stride: 4           # frames between the key frames of someone who moves
  max_gap: 16         # frames between those of someone who does not, up to 32
  deformation: 0.4    # 1 − IoU between two key frames' shapes that calls for a shorter stride,
  easy: 0.85          # unless the mask's quality (0 to 1) is above this
  change: 0.04        # mean change of a person's pixels (0 to 1) that calls for a key frame
  disagreement: 0.15  # a gap's doubt (0 to 1) above which it gets another key frame
  crowd_scale: 0.75   # a crowd's smaller windows, as a share of `size`; they cost a little over half
  prominent: 2.0      # a box with this many times the median's area stands out from a crowd
  bias: 0.5           # added to SAM's logits, since a limb in doubt is more often the person's than not
  speck: 0.03         # share of a mask under which an island is noise
  wider: 0.35         # added on each side of a window that misses its person, as for `margin`
  likeness_near: 0.3  # likeness (0 to 1) to their latest masks that a mask needs where expected,
  likeness_far: 0.8   # and anywhere else
  least: 0.15         # confidence under which a person counts as hidden
  back: 0.5           # and that which they need to be back
  covered: 0.7        # share of a mask or box that others cover, at which it is no person of its own

tracking:             # evidence is in log odds, and a track ends when it has none left
  start: 0.9          # evidence of a detection at detector.min_score, of the size detector.small
  size: 0.4           # less for each doubling of that size, and more for each halving
  enough: 1.5         # evidence at which weaker detections, added up, start a track's masks
  confirm: 4.5        # total evidence under which a track that fades was a mistake, and is withdrawn
  most: 6.0           # evidence that a track can hold, so that old looks do not outweigh new ones
  miss: 2.0           # evidence lost when the detector misses someone in plain view
  sure: 0.6           # confidence at which a mask halves that loss, or may replace another
  shrunk: 0.7         # share of a mask that, left after one step, calls for a look, or for a surer prompt
  patience: 1.0       # s for which a hidden person is looked for; then the detector must find them
  reach: 600          # frames that are decoded again to trace a new person back
  same: 0.5           # mask IoU at which two tracks are on one body
  claimed: 0.35       # share of a new mask that known people hold, at which it is a part of them
  mend: 0.25          # mask IoU at which a new mask continues a track that the detector missed
  misfit: 0.25        # 1 − box IoU, plus person pixels lacking, at which a mask is prompted again
  unfit: 0.75         # and at which a prompt has failed
  gain: 0.1           # in fit and quality together, that the new mask needs to replace the old
  outgrown: 2.0       # growth of area at which a track that began with a glimpse is prompted again
  doubtful: 0.25      # confidence under which a small mask is stored, but shown as nobody's; half for others
  still: 2.0          # s after which something that has not changed may be scenery,
  frozen: 0.01        # if no more than this share of its pixels has,
  alive: 2.0          # and if its mean evidence for a look is less than this

reid:                 # likeness runs from 0 to 1; see also same_person
  views: 8            # kept of each person
  good_view: 0.4      # share of the best view's confidence × size that another needs, to be kept
  clear: 0.03         # likeness by which a match must beat its rivals, and known strangers
  strangers: 0.98     # the quantile of those strangers' likeness to each other
  near: 0.06          # likeness that it is worth to turn up where one was heading,
  soon: 4.0           # falling to nothing after this many s
  late: 0.03          # likeness lost to an absence, as more strangers may have come,
  long: 30.0          # of this many s
  unsettled: 6.0      # s for which a new person may still turn out to be an old one
  handover: 8         # frames for which a dying track may linger beside its successor
  beside: 0.35        # body sizes within which that successor needs only same_person

shots:                         # distance = 1 − the peak correlation; about 0.7 if unrelated
  min_cut_distance: 0.45       # between the two frames of a cut
  min_cut_distance_ratio: 2.0  # to the median of the adjacent distances, which excludes fast pans
  min_contrast: 0.012          # standard deviation (0 to 1) below which a frame is blank
  max_dissolve_residual_fraction: 0.2  # deviation from a linear blend / the ends' difference

clusters:                     # the association of detections into people in preset=paper
  max_missed_frames: 24       # before a track ends; at most 32
  min_detections: 3           # to confirm a track
  idle_stride_passes: 6       # while there is no track, run one in this many detection passes
  min_iou: 0.02               # box IoU to match a detection that reaches detector.min_score
  low_score_min_iou: 0.45     # box IoU to match any other detection
  color_weight: 2.0           # match score = box IoU + color_weight × color similarity
  min_match_score: 1.5        # to assign a detection to a track
  color_update_fraction: 0.2  # weight of each detection in a track's color histogram

templates:
  bank: null            # a file from `python -m hvx.templates`; null uses 100 body-model templates
  share: 0.2            # fraction of a person's detections that become keyframes
  iterations: 5         # level-set iterations from each template
  kappa: [-12.743, -32.86, 17.052, -0.689]  # Eq. 5: bias, and the shape, color and edge weights
  log_odds_weight: 1.0  # of the probabilistic template, in its keyframe's evidence

propagate:
  size: [128, 96]       # px: a level set's height and width
  margin_fraction: 0.1  # padding on each side of a person, as a fraction of their longer side
  learned: true         # true uses the interpolation network; false uses the paper's cues
  rigid: false          # register frames by translation, rotation and scale instead of dense flow
  iterations: 0         # level-set iterations per frame
  color: 1.0            # weight of the color cue (Eq. 9); it and the next three need learned: false
  color_memory: 8.0     # frames: the distance at which a keyframe's colors have weight 1/e
  trust: 1.0            # fraction (0 to 1) of the keyframe's color log-odds to subtract from the cue
  motion: 0.0           # weight of the motion cue (Eq. 9)

level_set:
  width_pixels: 1.0     # ε of the smoothed step function
  magnitude: 0.1        # 1/σm² (Eq. 11); step_size × magnitude must not exceed 0.25
  direction: 0.1        # 1/σd² (Eq. 12)
  step_size: 1.0        # of gradient ascent

smooth:
  iterations: 0          # rounds of global optimization; no gain with propagate.learned
  steps: 1               # level-set iterations per round
  messages: 0.04         # 1/σm² (Eq. 16)
  tolerance_pixels: 0.0  # stop when a round's mean change of Φ is below this

follow:
  min_height: 0.0     # minimum longer side of a person, as a fraction of the frame's height
  top: null           # keep only the n people with the largest total mask area
  region: null        # [left, top, right, bottom], in fractions of the frame, that a person must enter

edges: 2.5            # strength of the full-resolution alignment of masks to image edges; 0 is off
same_person: 0.92     # minimum appearance similarity (0 to 1) to re-identify a returning person
