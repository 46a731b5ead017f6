"""Every number that the diagnosis, the plan and the correction go by. docs/methods.md gives the formulas."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Config:
    """A benchmark changes one part through the callback's ``config``. A loss whose weight is 0 is left out."""

    # The diagnosis.
    #: It reads this many rows of each domain for each class, within the two limits below.
    rows_a_class: int = 8
    fewest_diagnosed_rows: int = 512
    most_diagnosed_rows: int = 2048
    #: The inputs differ when the residual MMD² is more than this many standard deviations above chance.
    most_residual: float = 2.0
    #: An augmented source is tested by its validation rows, if there are this many.
    fewest_validation_rows: int = 32
    #: Without them, a shift of up to this many standard deviations of the augmentation is not counted.
    most_augmented_shift: float = 1.0
    #: A stream is sorted when rows that come together are more alike than chance by this many standard deviations.
    most_serial_likeness: float = 4.0
    #: Of a stream that cannot be read to its end, a sample with more than this share of one class proves nothing.
    most_streamed_share: float = 0.8
    #: Without the source, they differ when BatchNorm's unexplained moments have a mean square above this.
    most_moments: float = 0.008

    # The choice of an action.
    #: Classes overlap when the neighbour disagreement of the source's labels, over the number of classes, exceeds this.
    most_overlap: float = 0.12
    #: Predictions whose neighbour disagreement on the target is at most this are only refined.
    most_refined_disagreement: float = 0.2
    #: A regression is left alone unless its label's bins explain this share of the features' variance.
    least_explained: float = 0.5
    #: Its outputs are rescaled when standardising each domain leaves at most this share of the shift.
    most_standardized_shift: float = 0.6
    #: BatchNorm keeps the domains apart, and a regression is adapted, only if the inputs' shift is this many times
    #: the change of balance.
    least_shift_over_balance: float = 1.5

    # The schedule. Each delay is a share of it, and after it every loss stays on.
    #: Its length in optimizer steps, unless the Trainer's limit comes sooner.
    schedule_steps: int = 400
    #: The longest wait for enough rows of a source that can be read only once.
    diagnosis_delay: float = 0.05
    #: A model without BatchNorm trains this long before it is sharpened or refined.
    review_delay: float = 0.1

    # The losses.
    cic_weight: float = 10.0
    #: In a run that sharpens. Where the classes overlap, CIC starts at once.
    cic_delay: float = 0.25
    #: CIC's term that matches each class between several sources.
    between_sources: float = 0.0
    mcc_weight: float = 1.0
    mcc_temperature: float = 2.3
    mcc_memory: float = 0.9
    #: Labelled target rows get this head start, to say which cluster is which class.
    mcc_delay_with_labels: float = 0.1
    #: The two agreements need this many rows of each class in their memory, and are left out with more classes.
    fewest_remembered_rows: int = 4
    neighbor_weight: float = 1.0
    neighbor_delay: float = 0.25
    cluster_weight: float = 0.3
    cluster_delay: float = 0.4
    #: A run that only refines starts both agreements here.
    refine_delay: float = 0.4
    entropy_weight: float = 0.3
    entropy_delay: float = 0.25
    #: Of the user's loss on `labelled_target`, beside 1 for the source's; and where only the balance differs.
    labelled_weight: float = 0.5
    labelled_weight_when_correcting: float = 0.02

    # The correction.
    #: Unless only the balance differs or the prior is known, it changes the class of at most this share of the rows.
    most_changed: float = 0.03
    #: A class with n source rows gets n / (n + this) of its offset, as a model is poorly calibrated on a rare one.
    doubted_rows: float = 10.0
    #: Where only the balance differs, the offsets follow half of an estimate that is worth this many clear rows.
    telling_rows: float = 6.0
    #: Under a shift as large as the distance between two classes, this share of the rows may have crossed unseen.
    hidden_share: float = 0.2
    #: Before any label is seen, the standard deviation of each offset's error where the correction is sound, or this
    #: many widths of the share's interval if that is more.
    sure_deviation: float = 0.3
    interval_deviation: float = 2.0
    #: Under a shift, it is this share of the logits' own, beside this share of the move that a balance would ask for.
    shifted_deviation: float = 0.7
    balance_deviation: float = 0.5
    #: The target rows to which the weights of a head without a bias are fitted.
    fitted_rows: int = 1024
    #: The rows of each domain that are read for a checkpoint, or `rows_a_class` for each class if that is more.
    checkpoint_rows: int = 2048
    #: The most that are read for the final model, and for any pixels, tokens or sets of labels.
    most_target_rows: int = 16_384
    most_source_rows: int = 4096
    #: Between validations, a save reuses a correction that is at most this many steps old, and this share of the run.
    reused_steps: int = 20
    reused_share: float = 0.05

    # The running estimate, which no default loss of a classifier reads.
    #: It sees one step in this many. A run with no loss passes the target on those steps alone.
    estimate_period: int = 8
    estimate_period_without_losses: int = 128

    def diagnosed_rows(self, classes: int) -> int:
        return min(max(self.rows_a_class * classes, self.fewest_diagnosed_rows), self.most_diagnosed_rows)
