# Writes r_survey.csv, which test_against_r.py compares with. From the checkout:
#   python -m tests.weighting.test_against_r FOLDER
#   Rscript tests/weighting/r_survey.R FOLDER > tests/weighting/r_survey.csv
suppressMessages(library(survey))
options(warn = 2)  # A failure to converge is only a warning.
folder <- commandArgs(TRUE)[1]
sample <- read.csv(file.path(folder, "sample.csv"))
known <- read.csv(file.path(folder, "margins.csv"))
totals <- setNames(known$total, paste0(known$variable, known$level))
totals["(Intercept)"] <- sum(known$total[known$variable == "sex"])
design <- svrepdesign(
  data = sample, weights = ~w, repweights = "rw_", type = "JK1", scale = 0.8, combined.weights = TRUE
)

cat("# ", R.version.string, ", survey ", format(packageVersion("survey")), "\n", sep = "")
cat("method,bounds,numeric,column,", paste(seq_len(nrow(sample)), collapse = ","), "\n", sep = "")
for (numeric in c(FALSE, TRUE)) {
  formula <- if (numeric) ~ age + sex + region + income else ~ age + sex + region
  population <- totals[colnames(model.matrix(formula, sample))]
  for (case in list(c("raking", ""), c("linear", ""), c("logit", "0.4 2"), c("raking", "0.4 2"), c("linear", "0.4 2"))) {
    bounds <- if (case[2] == "") c(-Inf, Inf) else scan(text = case[2], quiet = TRUE)
    result <- calibrate(
      design, formula, population, calfun = case[1], bounds = bounds, epsilon = 1e-12, maxit = 200, compress = FALSE
    )
    columns <- cbind(weight = weights(result, "sampling"), weights(result, "analysis"))
    for (name in colnames(columns)) {
      cat(case, numeric, name, sprintf("%.9g", columns[, name]), sep = ",")
      cat("\n")
    }
  }
}
